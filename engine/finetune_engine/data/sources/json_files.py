"""Reads JSON and JSONL, told apart by their content, without holding the file in memory."""

import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Self, TextIO

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.data.names import CONVERSATION, is_known, normalise
from finetune_engine.data.records import BadRow, Row, Table
from finetune_engine.data.sources.limits import (
    MAX_ROW_CHARS,
    check_columns,
    check_record,
    nested_too_deeply,
    row_too_large,
)
from finetune_engine.data.sources.reading import ReadContext, bounded_lines, data_suffix

_CHUNK = 2**18
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_WRAPPED_LIST = re.compile(
    r'\s*\{\s*(?:"version"\s*:\s*(?:"[^"]*"|[\d.]+)\s*,\s*)?"(?:data|examples|rows|records|items|instances|train)"\s*:\s*\['
)


class WrittenNumber(float):
    """This number prints as it was written, so that an answer 1.10 is not trained as 1.1."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


# pandas writes a missing cell as NaN.
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, parse_constant=lambda _: None, strict=False)


def read_json(path: Path, context: ReadContext) -> Table:
    return Table(path.name, _rows(path, context))


def is_jsonl(lines: list[str]) -> bool:
    """Return whether a text's first lines each start like a JSON object."""
    filled = [line for line in lines if line.strip()][:20]
    return bool(filled) and all(re.match(r'\{\s*"[^"]+"\s*:', line) for line in filled)


def _rows(path: Path, context: ReadContext) -> Iterator[Row | BadRow]:
    with context.open_text(path) as file:
        head = file.read(_CHUNK)
        file.seek(0)
        if _is_line_based(head, data_suffix(path.name) != ".json"):
            yield from _line_rows(file, path.name, context.verbatim)
        else:
            for number, value in enumerate(_records(file, head, path.name, context), 1):
                yield _row(number, value, path.name)


def _is_line_based(head: str, is_named_jsonl: bool) -> bool:
    """Return whether the start of a file looks like JSONL."""
    lines = [line for line in head.split("\n") if line.strip()][:20]
    if not lines or lines[0].strip() in ("[", "{") or (len(lines) == 1 and not is_named_jsonl):
        return False
    complete_lines = sum(line.startswith(("{", "[")) and line.rstrip().endswith(("}", "]")) for line in lines)
    if lines[0].lstrip().startswith("["):
        return complete_lines > 1
    return is_named_jsonl or complete_lines > len(lines) / 2


def _line_rows(file: TextIO, name: str, verbatim: bool) -> Iterator[Row | BadRow]:
    for number, line in enumerate(bounded_lines(file, name), 1):
        if line.strip():
            row = _line_row(number, line, name)
            if verbatim and isinstance(row, BadRow):
                row = BadRow(number, row.reason, {"unread_line": line.removesuffix("\n")})
            yield row


def _line_row(number: int, line: str, name: str) -> Row | BadRow:
    try:
        # A byte order mark stays behind where files were joined.
        value = _DECODER.decode(line.strip().removeprefix("\ufeff").removesuffix(","))
    except json.JSONDecodeError as error:
        return BadRow(number, f"is not valid JSON: {_syntax_error_cause(error)}")
    except ValueError as error:  # An integer has more digits than Python will convert.
        return BadRow(number, f"is not valid JSON: {error}")
    except RecursionError:
        raise nested_too_deeply(name, number) from None
    return _row(number, value, name)


def _records(file: TextIO, head: str, name: str, context: ReadContext) -> Iterator[object]:
    """Yield the records of a file that is not JSONL: a list, a list under a key, or a series of values."""
    if opening := re.match(r"\s*\[", head) or _WRAPPED_LIST.match(head):
        skipped = file.read(opening.end())
        rest = yield from _values(file, name, first_line=1 + skipped.count("\n"), in_list=True)
        if re.search(r"[\[{]", rest):
            context.warnings.add(f"Only the first list in {name} was read; more follows it.")
        return
    values = _values(file, name, first_line=1, in_list=False)
    first_two = list(itertools.islice(values, 2))
    yield from _unwrap(first_two[0]) if len(first_two) == 1 else itertools.chain(first_two, values)


def _values(file: TextIO, name: str, first_line: int, in_list: bool) -> Generator[object, None, str]:
    """Yield one value after another, up to the end of the list or file. Return the start of what follows the list."""
    buffer = ""
    offset = 0
    line = first_line  # This is the line of the file on which the buffer starts.
    count = 0
    exhausted = False
    while True:
        offset += len(_BETWEEN_VALUES.match(buffer, offset)[0])  # type: ignore[index]
        if in_list and buffer.startswith("]", offset):
            return buffer[offset + 1 :] + file.read(_CHUNK)
        if exhausted and offset == len(buffer) and not in_list:
            return ""
        try:
            value, end = _DECODER.raw_decode(buffer, offset)
            if end < len(buffer) or exhausted:
                offset = end
                count += 1
                yield value
                continue
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if exhausted or not cut_short:
                raise InputError(
                    f"{name} is not valid JSON",
                    f"{_syntax_error_cause(error)} on line {line + error.lineno - 1}, in record {count + 1}.",
                    "Mend the file there. In JSONL, a broken line would cost only that line.",
                ) from None
        except ValueError as error:  # An integer has more digits than Python will convert.
            raise InputError(f"{name} is not valid JSON", summarise(error), f"Mend record {count + 1}.") from None
        except RecursionError:
            raise nested_too_deeply(name, count + 1) from None
        if len(buffer) - offset > MAX_ROW_CHARS:
            raise row_too_large(name, count + 1)
        more = file.read(max(_CHUNK, len(buffer) - offset))
        line += buffer.count("\n", 0, offset)
        buffer = buffer[offset:] + more
        offset = 0
        exhausted = not more


def _syntax_error_cause(error: json.JSONDecodeError) -> str:
    """Return the cause of a syntax error, naming the usual leftovers of pasting and editing where it is one of them."""
    rest = error.doc[error.pos :].lstrip()
    if rest.startswith("```"):
        return "A Markdown code fence"
    if rest.startswith(("//", "/*", "#")):
        return "A comment"
    # Newer versions of Python point at the comma, and older ones at the bracket after it.
    if "trailing comma" in error.msg or (rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(",")):
        return "A trailing comma"
    return error.msg.removesuffix(" at")


def _unwrap(value: object) -> list[object]:
    """Return the records of a file that is one object.

    They may lie under a key, or in one of the orientations of pandas. Otherwise the object is the one record.
    """
    if not isinstance(value, dict) or not value:
        return [value]
    parts = list(value.values())
    if any(normalise(key) in CONVERSATION and _is_conversation(part) for key, part in value.items()):
        return [value]
    if "mapping" in value or "contents" in value:  # One conversation of ChatGPT's or of Gemini's.
        return [value]
    if isinstance(columns := value.get("columns"), list) and isinstance(rows := value.get("data"), list):
        return [dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row for row in rows]
    if all(isinstance(part, dict) for part in parts):
        # The outer keys are columns if the inner ones are row numbers, or if only the outer ones are known names.
        if all(key.isdecimal() for key in parts[0]) or (any(map(is_known, value)) and not any(map(is_known, parts[0]))):
            return [{column: cells.get(index) for column, cells in value.items()} for index in parts[0]]
        return parts
    lists = [part for part in parts if isinstance(part, list)]
    lists_of_objects = [part for part in lists if part and isinstance(part[0], dict)]
    if len(lists_of_objects) == 1:
        return lists_of_objects[0]
    if len(lists) == len(parts) and len(set(map(len, lists))) == 1 and not lists_of_objects:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    return [value]


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in value
    )


def _row(number: int, value: object, name: str) -> Row | BadRow:
    """Return a JSON value as a row. A bare string is a text, and a bare list is a conversation or a row of cells."""
    check_record(value, name, number)
    if isinstance(value, dict):
        return Row(number, value)
    if isinstance(value, str):
        return Row(number, {"text": value})
    match value:
        case [str(text), {"entities": list(entities)}]:  # spaCy's training data.
            return Row(number, {"text": text, "entities": entities})
    if _is_conversation(value):
        return Row(number, {"messages": value})
    if isinstance(value, list) and not any(isinstance(cell, dict | list) for cell in value):
        check_columns(len(value), name, number)
        return Row(number, {str(index): cell for index, cell in enumerate(value, 1)})
    return BadRow(number, "is not a JSON object")
