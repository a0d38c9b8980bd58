"""From a grid of text cells, as in a CSV file or a sheet, to named rows: titles, the header and ragged lines."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from finetune_engine.data.names import is_known, normalise
from finetune_engine.data.records import BadRow, Row, Table
from finetune_engine.data.sources.reading import Reading

Line = tuple[int, list[str]]

_SAMPLE_LINES = 200
_MAX_TITLE_LINES = 10


def table_from_grid(name: str, lines: Iterator[Line], reading: Reading) -> Table:
    filled = (line for line in lines if any(cell.strip() for cell in line[1]))
    sample = list(itertools.islice(filled, _SAMPLE_LINES))
    if not sample:
        return Table(name, iter(()))
    at = _find_header(sample, reading.header)
    if at is None:
        widths = Counter(len(_trimmed(cells)) for _, cells in sample)
        names = [str(n + 1) for n in range(max(widths, key=lambda width: (widths[width], width)))]
        reading.notes.add(
            f"{name} has no header, so its columns go by number. If it has one, add --set columns.header=true."
        )
    else:
        names = _column_names(sample[at][1])
        if reading.header is None and not any(map(is_known, names)):
            reading.notes.add(
                f"Line {sample[at][0]} of {name} is taken as its header. If it is not, add --set columns.header=false."
            )
        if at:
            reading.notes.add(f"The header of {name} is on line {sample[at][0]}; what stands above it was skipped.")
    body = sample if at is None else sample[at + 1 :]
    return Table(name, _rows(itertools.chain(body, filled), names), headerless=at is None)


def _find_header(sample: list[Line], declared: bool | None) -> int | None:
    if declared is False:
        return None
    counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
    usual = Counter(reversed(counts)).most_common(1)[0][0]
    first_full = next(at for at, count in enumerate(counts) if count >= usual)
    for at, (_, cells) in enumerate(sample[:_MAX_TITLE_LINES]):
        known = sum(map(is_known, cells))
        # One familiar word further down is as likely a cell of the data.
        if at > first_full and (declared or known < min(2, usual)):
            continue
        if known >= min(2, usual) or (known and counts[at] >= usual and all(map(_is_name, cells))):
            return at
    # No familiar names: a title is narrower than the table, and a header is unlike the rows under it.
    at = first_full
    cells = sample[at][1]
    recurs = any(a == b and a.strip() for _, other in sample[at + 1 :] for a, b in zip(cells, other, strict=False))
    return at if declared or (all(map(_is_name, cells)) and not recurs) else None


def _is_name(cell: str) -> bool:
    cell = cell.strip()
    return not cell or (len(cell.split()) <= 3 and len(cell) <= 40 and not re.search(r"[.?!]$|^[\W\d]+$", cell))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index + 1 for index, cell in enumerate(cells) if cell.strip())]


def _column_names(cells: list[str]) -> list[str]:
    names: list[str] = []
    for index, cell in enumerate(_trimmed(cells), 1):
        name = cell.strip() or f"Unnamed: {index}"
        names.append(f"{name} ({index})" if normalise(name) in map(normalise, names) else name)
    return names


def _rows(lines: Iterator[Line], names: list[str]) -> Iterator[Row | BadRow]:
    for number, cells in lines:
        cells = _trimmed(cells)
        if len(cells) > len(names):
            yield BadRow(number, f"has {len(cells)} cells for {len(names)} columns; is a delimiter unquoted?")
        elif cells == names:
            yield BadRow(number, "repeats the header")
        else:
            yield Row(number, dict(itertools.zip_longest(names, cells, fillvalue="")))
