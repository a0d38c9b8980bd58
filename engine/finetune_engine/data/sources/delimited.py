"""This module reads CSV and TSV files, and detects their delimiter."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

from finetune_engine.data.names import is_known
from finetune_engine.data.records import Table
from finetune_engine.data.sources.grid import Line, table_from_grid
from finetune_engine.data.sources.reading import MAX_ROW_CHARS, ReadContext, bounded_lines

_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 300
_NO_DELIMITER = "\x1f"
"""This character does not occur in text, so choosing it reads the file as a single column."""


def read_delimited(path: Path, context: ReadContext) -> Table:
    return table_from_grid(path.name, _grid(path, context), context)


def _grid(path: Path, context: ReadContext) -> Iterator[Line]:
    """Yield the file's records as lists of cells."""
    csv.field_size_limit(MAX_ROW_CHARS)
    with context.open_text(path) as file:
        lines = bounded_lines(file, path.name)
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        if sample and (declared := re.fullmatch(r"sep=(.)\s*", sample[0])):  # Excel's own hint.
            delimiter = declared[1]
            sample[0] = "\n"
        else:
            delimiter = _choose_delimiter(sample)
        yield from _parse(itertools.chain(sample, lines), delimiter, _has_space_after_delimiter(sample, delimiter))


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

    def feed() -> Iterator[str]:
        while (line := lines_to_reread.popleft() if lines_to_reread else next(lines, None)) is not None:
            record_lines.append(line)
            yield line

    line_number = 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                yield line_number, cells
                line_number += len(record_lines)
                record_lines.clear()
            return
        except csv.Error:
            yield line_number, record_lines[0].rstrip("\n").split(delimiter)
            line_number += 1
            lines_to_reread.extendleft(reversed(record_lines[1:]))
            record_lines.clear()
