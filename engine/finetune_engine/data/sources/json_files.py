"""JSON and JSONL, told apart by their content, and read without holding the file in memory."""

import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from finetune_engine.contract.errors import InputError
from finetune_engine.data.limits import MAX_NESTING, MAX_ROW_CHARS, nested_too_deeply, row_too_large
from finetune_engine.data.names import CONVERSATION, normalise
from finetune_engine.data.records import BadRow, Row, Table
from finetune_engine.data.sources.reading import Reading, bounded_lines

_CHUNK = 2**18
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_WRAPPED_LIST = re.compile(r'\s*\{\s*"(?:data|examples|rows|records|items|instances|train)"\s*:\s*\[')


class WrittenNumber(float):
    """A number that prints as it was written, so that an answer 1.10 is not trained as 1.1."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


# pandas writes a missing cell as NaN.
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, parse_constant=lambda _: None, strict=False)


def read_json(path: Path, reading: Reading) -> Table:
    return Table(path.name, _rows(path, reading))


def _rows(path: Path, reading: Reading) -> Iterator[Row | BadRow]:
    with reading.open_text(path) as file:
        head = file.read(_CHUNK)
        file.seek(0)
        if _is_line_based(head, ".json" not in path.suffixes):
            yield from _line_rows(file, path.name)
        else:
            for number, value in enumerate(_records(file, head, path.name, reading), 1):
                yield _row(number, value, path.name)


def _is_line_based(head: str, named_so: bool) -> bool:
    lines = [line for line in head.split("\n") if line.strip()][:20]
    if not lines or lines[0].strip() in ("[", "{") or (len(lines) == 1 and not named_so):
        return False
    whole = sum(line.startswith(("{", "[")) and line.rstrip().endswith(("}", "]")) for line in lines)
    if lines[0].lstrip().startswith("["):
        return whole > 1
    return named_so or whole > len(lines) / 2


def _line_rows(file: TextIO, name: str) -> Iterator[Row | BadRow]:
    for number, line in enumerate(bounded_lines(file, name), 1):
        if line.strip():
            try:
                # A byte order mark stays behind where files were joined.
                yield _row(number, _DECODER.decode(line.strip().removeprefix("\ufeff").removesuffix(",")), name)
            except ValueError as error:
                yield BadRow(number, f"is not valid JSON: {getattr(error, 'msg', error)}")
            except RecursionError:
                raise nested_too_deeply(name, number) from None


def _records(file: TextIO, head: str, name: str, reading: Reading) -> Iterator[Any]:
    if opening := re.match(r"\s*\[", head) or _WRAPPED_LIST.match(head):
        skipped = file.read(opening.end())
        rest = yield from _values(file, name, first_line=1 + skipped.count("\n"), in_list=True)
        if re.search(r"[\[{]", rest):
            reading.notes.add(f"Only the first list in {name} was read; more follows it.")
        return
    values = _values(file, name, first_line=1, in_list=False)
    first_two = list(itertools.islice(values, 2))
    yield from _unwrap(first_two[0]) if len(first_two) == 1 else itertools.chain(first_two, values)


def _values(file: TextIO, name: str, first_line: int, in_list: bool) -> Generator[Any, None, str]:
    """One value after another, up to the end of the list or file. Returns the start of what follows the list."""
    buffer, at, line, count, exhausted = "", 0, first_line, 0, False
    while True:
        at += len(_BETWEEN_VALUES.match(buffer, at)[0])  # type: ignore[index]
        if in_list and buffer.startswith("]", at):
            return buffer[at + 1 :] + file.read(_CHUNK)
        if exhausted and at == len(buffer) and not in_list:
            return ""
        try:
            value, end = _DECODER.raw_decode(buffer, at)
            if end < len(buffer) or exhausted:
                at, count = end, count + 1
                yield value
                continue
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if exhausted or not cut_short:
                raise InputError(
                    f"{name} is not valid JSON",
                    f"{error.msg.removesuffix(' at')} on line {line + error.lineno - 1}, in record {count + 1}.",
                    "Mend the file there. In JSONL, a broken line would cost only that line.",
                ) from None
        except RecursionError:
            raise nested_too_deeply(name, count + 1) from None
        if len(buffer) - at > MAX_ROW_CHARS:
            raise row_too_large(name, count + 1)
        more = file.read(max(_CHUNK, len(buffer) - at))
        line += buffer.count("\n", 0, at)
        buffer, at, exhausted = buffer[at:] + more, 0, not more


def _unwrap(value: Any) -> list[Any]:
    """The records in a file that is one object: under a key, by column or by index (as pandas saves), or itself."""
    if not isinstance(value, dict) or not value:
        return [value]
    parts = list(value.values())
    if any(normalise(key) in CONVERSATION and _is_conversation(part) for key, part in value.items()):
        return [value]
    if all(isinstance(part, dict) for part in parts):
        if all(key.isdecimal() for key in parts[0]):
            return [{column: cells.get(index) for column, cells in value.items()} for index in parts[0]]
        return parts
    lists = [part for part in parts if isinstance(part, list)]
    of_objects = [part for part in lists if part and isinstance(part[0], dict)]
    if len(of_objects) == 1:
        return of_objects[0]
    if len(lists) == len(parts) and len(set(map(len, lists))) == 1 and not of_objects:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    return [value]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and ("role" in m or "from" in m) for m in value)


def _row(number: int, value: Any, name: str) -> Row | BadRow:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list))
        if not (level := [item for part in inner for item in part if isinstance(item, dict | list)]):
            break
    else:
        raise nested_too_deeply(name, number)
    if isinstance(value, dict):
        return Row(number, value)
    if isinstance(value, str):
        return Row(number, {"text": value})
    if _is_conversation(value):
        return Row(number, {"messages": value})
    return BadRow(number, "is not a JSON object")
