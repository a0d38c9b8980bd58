"""Reads CSV and TSV files, and detects their delimiter."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from finetune_engine.data.batching import next_batch
from finetune_engine.data.cells import unescape_formula
from finetune_engine.data.names import is_known
from finetune_engine.data.records import Table
from finetune_engine.data.sources.grid import Line, table_from_grid
from finetune_engine.data.sources.limits import MAX_COLUMNS, MAX_ROW_CHARS, row_too_large
from finetune_engine.data.sources.reading import ReadContext, bounded_lines
from finetune_engine.data.sources.tagged import is_conll, read_conll

_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 300
_SAMPLE_CHARS = 2**21
_NO_DELIMITER = "\x1f"
"""This character does not occur in text, so choosing it reads the file as a single column."""
_MIN_REGULAR_SHARE = 0.9
_MAX_REREAD_LINES = 1_000_000
_DECLARED_DELIMITER = re.compile(r"sep=(.)\s*")
"""Excel's own hint, on the first line."""


class _RecordTooLargeError(Exception):
    """The record that starts on the line given has grown past the limit."""


def read_delimited(path: Path, context: ReadContext) -> Table:
    if is_conll(context.first_lines(path)):
        return read_conll(path, context)
    lines = _grid(path, context)
    if not context.verbatim:
        lines = ((number, list(map(unescape_formula, cells))) for number, cells in lines)
    return table_from_grid(path.name, lines, context)


def is_table(lines: list[str]) -> bool:
    """Return whether a text's first lines are a table: regular rows, with tabs or under known column names."""
    try:
        delimiter = _choose_delimiter(lines)
    except _RecordTooLargeError:  # Its quotes run on from line to line, and never close.
        return False
    rows = [cells for _, cells in _parse(iter(lines), delimiter, spaced=True) if any(cells)]
    if len(rows) < 2:
        return False
    column_count = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    # Indented prose and code have tabs too, but nothing before the first one.
    regular_rows = sum(len(cells) == column_count and bool(cells[0].strip()) for cells in rows)
    has_known_header = any(
        len(cells) == column_count and sum(map(is_known, cells)) >= max(2, column_count / 3) for cells in rows[:4]
    )
    if has_known_header and delimiter == "\t":
        return True
    is_regular = column_count > 1 and regular_rows >= _MIN_REGULAR_SHARE * len(rows)
    # A Markdown table has nothing before its first bar either, and so is not regular.
    return is_regular and (delimiter == "\t" or has_known_header)


def _grid(path: Path, context: ReadContext) -> Iterator[Line]:
    """Yield the file's records as lists of cells."""
    with context.open_text(path, "" if context.verbatim else None) as file:
        lines = bounded_lines(file, path.name)
        sample = next_batch(lines, _SAMPLE_LINES, _SAMPLE_CHARS, len)
        try:
            if sample and (declared := _DECLARED_DELIMITER.fullmatch(sample[0])):
                delimiter = declared[1]
                sample[0] = "\n"
            else:
                delimiter = _choose_delimiter(sample)
            context.layout.delimiter = None if delimiter == _NO_DELIMITER else delimiter
            all_lines = itertools.chain(sample, lines)
            if delimiter == "\t" and _is_unquoted_tsv(sample):
                yield from enumerate((_split(line, "\t") for line in all_lines), 1)
                return
            for number, cells in _parse(all_lines, delimiter, _has_space_after_delimiter(sample, delimiter)):
                if _may_hold_several_rows(cells, delimiter):
                    warning = "A quoted cell spans lines that look like rows; check for a stray quote"
                    context.warnings.add_for_row(warning, number)
                yield number, cells
        except _RecordTooLargeError as error:
            raise row_too_large(path.name, error.args[0], ", or opens a quote that is never closed") from None


def _split(line: str, delimiter: str) -> list[str]:
    """Return a line's cells, with its quotes as ordinary text."""
    return line.rstrip("\r\n").split(delimiter, MAX_COLUMNS)


def _is_unquoted_tsv(sample: list[str]) -> bool:
    """Return whether quotes are ordinary text: every line has the same number of tabs, and a quote is malformed."""
    if len({line.count("\t") for line in sample if line.strip()}) > 1:
        return False
    try:
        deque(csv.reader(sample, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return True
    return False


def _may_hold_several_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether each line of a record has a whole row's delimiters. Prose has commas by chance, so they pass."""
    if delimiter == "," or len(cells) < 2:
        return False
    lines = delimiter.join(cells).split("\n")
    return len(lines) > 1 and all(line.count(delimiter) == len(cells) - 1 for line in lines)


def _choose_delimiter(sample: list[str]) -> str:
    """Return the delimiter that yields known column names, or else the most consistent number of columns.

    csv.Sniffer counts characters line by line, which prose and line breaks inside cells defeat.
    """

    def score(delimiter: str) -> tuple[int, float]:
        """Return the number of known column names, and then the fraction of rows with the usual number of columns."""
        rows = [cells for _, cells in _parse(iter(sample), delimiter, spaced=True) if any(cells)]
        if not rows:
            return 0, 0
        known_names = max(sum(map(is_known, cells)) for cells in rows[:10])
        if delimiter == _NO_DELIMITER:
            return known_names, 0.7
        column_count, regular_rows = Counter(map(len, reversed(rows))).most_common(1)[0]
        # The wrong delimiter leaves the quotes around cells unparsed.
        stray_quotes = sum(any(cell.count('"') % 2 for cell in cells) for cells in rows)
        return known_names, (regular_rows - stray_quotes / 2) / len(rows) if column_count > 1 else 0

    return max(_DELIMITERS + _NO_DELIMITER, key=score)


def _has_space_after_delimiter(sample: list[str], delimiter: str) -> bool:
    """Return whether a space follows every delimiter, as in a file typed by hand."""
    # A space before a quote makes this parse split the quoted cell, so trust only second cells, and only a majority.
    spaced = [row[1].startswith(" ") for _, row in _parse(iter(sample), delimiter, spaced=False) if row[1:2] > [""]]
    return bool(spaced) and spaced[0] and sum(spaced) > len(spaced) / 2


def _parse(lines: Iterator[str], delimiter: str, spaced: bool) -> Iterator[Line]:
    """Yield each record with the line that it starts on.

    A quote that opens no valid cell is text, and does not swallow the lines after it.
    """
    lines_to_reread: deque[str] = deque()
    record_lines: list[str] = []
    line_number = 1
    lines_reread = 0

    def feed() -> Iterator[str]:
        record_chars = 0
        while (line := lines_to_reread.popleft() if lines_to_reread else next(lines, None)) is not None:
            record_chars = record_chars + len(line) if record_lines else len(line)
            if record_chars > MAX_ROW_CHARS:
                raise _RecordTooLargeError(line_number)
            record_lines.append(line)
            yield line

    csv.field_size_limit(MAX_ROW_CHARS)
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                yield line_number, cells[: MAX_COLUMNS + 1]  # One too many is enough for a refusal.
                line_number += len(record_lines)
                record_lines.clear()
            return
        except csv.Error:
            yield line_number, _split(record_lines[0], delimiter)
            # Where each line closes a quote and opens another, every record would run on to the end of the file.
            if (lines_reread := lines_reread + len(record_lines)) > _MAX_REREAD_LINES + 10 * line_number:
                raise _RecordTooLargeError(line_number) from None
            line_number += 1
            lines_to_reread.extendleft(reversed(record_lines[1:]))
            record_lines.clear()
