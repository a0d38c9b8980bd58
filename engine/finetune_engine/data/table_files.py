"""This module writes a table as CSV, TSV, JSONL, Parquet or xlsx, a row at a time. No cell becomes a formula."""

import csv
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune_engine.contract.errors import FinetuneError, InputError, summarise
from finetune_engine.data.records import WarningLog
from finetune_engine.util.disk import atomic_file
from finetune_engine.util.locations import expand_home

if TYPE_CHECKING:
    import pyarrow

Record = Mapping[str, object]
Records = Callable[[], Iterable[Record]]
"""A function that returns all the rows, each time that it is called."""

_FORMULA_START = re.compile(r"\s*[=+\-@]")
_PLAIN_NUMBER = re.compile(r"\s*[+-]?[\d.,]+(?:[eE][+-]?\d+)?%?\s*")
_XML_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_XLSX_MAX_ROWS = 2**20 - 1
_XLSX_MAX_CHARS = 32_767
_PARQUET_GROUP_ROWS = 4096


def new_table_path(name: str) -> Path:
    """Return the absolute path of a table to be written, or raise an error if it cannot be."""
    path = expand_home(name).resolve()
    if path.suffix.lower() not in _WRITERS:
        cause = f"{path.name} does not end in {', '.join(_WRITERS)}."
        raise InputError("Unknown kind of file", cause, "Choose a name with one of those endings.")
    if path.exists():
        raise InputError("The file already exists", f"Nothing overwrites {path}.", "Choose a new name.")
    parent = next(folder for folder in path.parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        cause = f"{parent} is not a folder that you can write to."
        raise InputError(f"Cannot write {path.name}", cause, "Choose another folder.")
    return path


def check_row_limit(path: Path, rows: int) -> None:
    if path.suffix.lower() == ".xlsx" and rows > _XLSX_MAX_ROWS:
        cause = f"There are {rows:,} rows, and a sheet holds {_XLSX_MAX_ROWS:,}."
        raise InputError("Too many rows for xlsx", cause, "Write a CSV or a Parquet file.")


def write_table(path: Path, columns: list[str], records: Records) -> list[str]:
    """Write the file, whole or not at all. Return a notice for each kind of change that its format forced on cells."""
    warnings = WarningLog()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as staged:
            _WRITERS[path.suffix.lower()](staged, columns, records, warnings)
    except OSError as error:
        raise unwritable(path, error) from None
    return warnings.messages()


def unwritable(path: Path, error: OSError) -> FinetuneError:
    return FinetuneError(f"Cannot write {path.name}", summarise(error), "Free some space, and run the command again.")


def _write_delimited(path: Path, columns: list[str], records: Records, warnings: WarningLog, delimiter: str) -> None:
    def cell_text(value: object, row: int) -> str:
        text = _as_text(value)
        if not _FORMULA_START.match(text) or _PLAIN_NUMBER.fullmatch(text):
            return text
        warning = (
            "An apostrophe was put before cells that a spreadsheet would run as formulas; xlsx and JSONL need none"
        )
        warnings.add_for_row(warning, row)
        return f"'{text}"

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for row, values in _header_and_rows(columns, records):
            writer.writerow([cell_text(value, row) for value in values])


def _write_jsonl(path: Path, columns: list[str], records: Records, warnings: WarningLog) -> None:
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for record in records():
            file.write(_as_json({column: record[column] for column in columns if column in record}) + "\n")


def _write_xlsx(path: Path, columns: list[str], records: Records, warnings: WarningLog) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: object, row: int) -> object:
        # A spreadsheet's numbers have 15 digits, so a longer id must be text.
        if value is None or (isinstance(value, int | float) and abs(value) < 10**15):
            return value
        text = _XML_CONTROLS.sub(lambda control: f"_x{ord(control[0]):04X}_", _as_text(value))
        if len(text) > _XLSX_MAX_CHARS:
            warnings.add_for_row(f"Cells were cut to the {_XLSX_MAX_CHARS:,} characters that xlsx allows", row)
        text_cell = WriteOnlyCell(sheet, text[:_XLSX_MAX_CHARS])
        text_cell.data_type = "s"  # openpyxl would take a leading "=" for a formula, and "#N/A" for an error.
        return text_cell

    for row, values in _header_and_rows(columns, records):
        sheet.append([cell(value, row) for value in values])
    book.save(path)


def _write_parquet(path: Path, columns: list[str], records: Records, warnings: WarningLog) -> None:
    import pyarrow
    import pyarrow.parquet

    types = dict.fromkeys(columns, pyarrow.null())
    for group in _groups(records):
        types = {column: _common_type(types[column], [row.get(column) for row in group]) for column in columns}
    types = {column: pyarrow.string() if kind == pyarrow.null() else kind for column, kind in types.items()}

    def array(column: str, group: list[Record]) -> "pyarrow.Array":
        values = [record.get(column) for record in group]
        if types[column] == pyarrow.string():
            values = [None if value is None else _as_text(value) for value in values]
        return pyarrow.array(values, types[column])

    schema = pyarrow.schema([(_as_text(column), kind) for column, kind in types.items()])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in _groups(records):
            writer.write_batch(pyarrow.record_batch([array(column, group) for column in columns], schema))


def _common_type(so_far: "pyarrow.DataType", values: list[object]) -> "pyarrow.DataType":
    """Return the type that holds a column's earlier values and these. A column of mixed types becomes text."""
    import pyarrow

    try:
        schemas = [pyarrow.schema([("column", kind)]) for kind in (so_far, pyarrow.array(values).type)]
        kind = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return pyarrow.string()
    return pyarrow.string() if "struct<>" in str(kind) else kind  # Parquet cannot store an object with no keys.


def _groups(records: Records) -> Iterator[list[Record]]:
    rows = iter(records())
    while group := list(itertools.islice(rows, _PARQUET_GROUP_ROWS)):
        yield group


def _header_and_rows(columns: list[str], records: Records) -> Iterator[tuple[int, list[object]]]:
    """Yield each line's values with its number in the file, in which the header is 1."""
    yield 1, list(columns)
    for row, record in enumerate(records(), 2):
        yield row, [record.get(column) for column in columns]


def _as_text(value: object) -> str:
    """Return a cell as text, without the lone surrogates that undecodable bytes leave."""
    if value is None:
        return ""
    text = _as_json(value) if isinstance(value, bool | list | dict) else str(value)
    return text.encode(errors="replace").decode()


def _as_json(value: object) -> str:
    return json.dumps(_without_nan(value), ensure_ascii=False, default=str)


def _without_nan(value: object) -> object:
    """Return the value with null for each number that is not finite, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


_WRITERS: dict[str, Callable[[Path, list[str], Records, WarningLog], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
