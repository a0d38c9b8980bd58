"""Knows the text formats that carry their labels in their lines: fastText's and CoNLL's."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from finetune_engine.data.annotations import spans_of_tokens
from finetune_engine.data.records import BadRow, Row, RowError, Table
from finetune_engine.data.sources.reading import ReadContext, Reader, bounded_lines

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_ENTITY_TAG = re.compile(r"O|[BIESLU]-[\w-]+")
_MIN_SHARE = 0.9
_CONLLU_COLUMNS = 10


def tagged_reader(lines: list[str]) -> Reader | None:
    """Return the reader for a file that starts with these lines, if it is in one of the formats."""
    if _is_fasttext(lines):
        return _read_fasttext
    return read_conll if is_conll(lines) else None


def _is_fasttext(lines: list[str]) -> bool:
    """Return whether most of a text's first lines start or end with a fastText label."""
    words = [line.split() for line in lines if line.strip()]
    labelled = sum(bool(_FASTTEXT_LABEL.match(line[0]) or _FASTTEXT_LABEL.match(line[-1])) for line in words)
    return labelled > len(words) / 2


def _read_fasttext(path: Path, context: ReadContext) -> Table:
    def rows() -> Iterator[Row]:
        with context.open_text(path) as file:
            for number, line in enumerate(bounded_lines(file, path.name), 1):
                labels = list(dict.fromkeys(_FASTTEXT_LABEL.findall(line)))
                if line.strip():
                    yield Row(number, {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": ", ".join(labels)})

    return Table(path.name, rows())


def is_conll(lines: list[str]) -> bool:
    """Return whether a text's first lines each hold a token and its tags, with blank lines between sentences."""
    text = "".join(line for line in lines if not line.startswith(("# ", "-DOCSTART-")))
    blocks = re.split(r"\n\s*\n", text.strip())
    sentences = [[line.split() for line in block.splitlines() if line.strip()] for block in blocks]
    tokens = [fields for sentence in sentences for fields in sentence]
    if len(tokens) < 3 or sum(len(fields) == len(tokens[0]) > 1 for fields in tokens) < _MIN_SHARE * len(tokens):
        return False
    is_divided = len(sentences) > 1
    first = 1 if is_divided else 0  # Without blank lines, a header shows that it is a table of single words.
    for tags in zip(*(fields[1:] for fields in tokens if len(fields) == len(tokens[0])), strict=True):
        if all(map(_ENTITY_TAG.fullmatch, tags[first:])) and any(tag[:2] in ("B-", "I-") for tag in tags):
            return True
    # Other tags, such as parts of speech, show in the full stops that have a line of their own.
    full_stops = sum(bool({".", "?", "!"} & set(sentence[-1][:2])) for sentence in sentences)
    return is_divided and full_stops > len(sentences) / 2


def read_conll(path: Path, context: ReadContext) -> Table:
    """Read each sentence as a row, with its tokens joined by spaces, and its entities as spaCy's offsets."""
    first_lines = context.first_lines(path)
    sample = [fields for line in first_lines if len(fields := _fields(line)) > 1]
    is_numbered = bool(sample) and all(re.fullmatch(r"\d+([-.]\d+)?", fields[0]) for fields in sample)
    columns = list(zip(*sample, strict=False))
    tagged = [index for index, tags in enumerate(columns) if all(map(_ENTITY_TAG.fullmatch, tags[1:])) and index]
    # CoNLL-2003 has its chunks before its entities. CoNLL-U, which numbers its tokens, has its parts of speech fourth.
    tag_column = max((index for index in tagged if len(set(columns[index])) > 1), default=None)
    tag_column = tag_column or (3 if is_numbered and len(columns) == _CONLLU_COLUMNS else max(1, len(columns) - 1))
    has_header = bool(tagged) and not _ENTITY_TAG.fullmatch(sample[0][tag_column])

    def rows() -> Iterator[Row | BadRow]:
        with context.open_text(path) as file:
            lines = itertools.islice(bounded_lines(file, path.name), has_header, None)
            blocks = (
                list(filter(None, map(_fields, block)))
                for is_blank, block in itertools.groupby(lines, str.isspace)
                if not is_blank
            )
            for number, block in enumerate(filter(None, blocks), 1):
                block = [fields for fields in block if not is_numbered or fields[0].isdecimal()]
                if any(len(fields) <= tag_column for fields in block):
                    yield BadRow(number, "has a token without a tag")
                    continue
                try:
                    text, spans = spans_of_tokens(
                        *([fields[at] for fields in block] for at in (is_numbered, tag_column))
                    )
                except RowError as error:
                    yield BadRow(number, str(error))
                else:
                    yield Row(number, {"text": text, "entities": list(map(list, spans))})

    return Table(path.name, rows())


def _fields(line: str) -> list[str]:
    """Return a token's fields, or none for a comment. A token may itself be a "#"."""
    fields = line.strip("\r\n ").split("\t") if "\t" in line.strip() else line.split()
    is_comment = line.startswith("# ") and ("=" in line or not _ENTITY_TAG.fullmatch(fields[-1]))
    return [] if is_comment or line.startswith("-DOCSTART-") else [field.strip() for field in fields]
