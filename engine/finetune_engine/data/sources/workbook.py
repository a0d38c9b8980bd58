"""This module reads Excel workbooks (xlsx)."""

import datetime
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, cast

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Table
from finetune_engine.data.sources.grid import Line, table_from_grid
from finetune_engine.data.sources.reading import ReadContext, unreadable

if TYPE_CHECKING:
    from openpyxl.cell.cell import Cell, MergedCell
    from openpyxl.worksheet.worksheet import Worksheet


def read_workbook(path: Path, context: ReadContext) -> Table:
    return table_from_grid(path.name, _grid(path, context), context)


def _grid(path: Path, context: ReadContext) -> Iterator[Line]:
    import openpyxl  # Slow to import, and rarely needed.

    with context.open_binary(path) as file:
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheet = _choose_sheet(cast("list[Worksheet]", book.worksheets), path, context)
                # Some writers record a wrong size, which would cut rows off. Only read-only sheets have this method.
                sheet.reset_dimensions()  # type: ignore[attr-defined]
                for number, cells in enumerate(sheet.iter_rows(), 1):
                    yield number, [_cell_text(cell) for cell in cells] or [""]
        except InputError:
            raise
        except Exception as error:  # Damage surfaces as zip, XML, key and type errors alike.
            raise unreadable(path, error) from None


def _choose_sheet(sheets: list["Worksheet"], path: Path, context: ReadContext) -> "Worksheet":
    """Return the sheet that `data_config` names, or else the first one with content."""
    names = ", ".join(sheet.title for sheet in sheets)
    if context.config is not None:
        for sheet in sheets:
            if sheet.title == context.config:
                return sheet
        raise InputError("No such sheet", f"{path.name} has the sheets {names}.", "Set data_config to one of them.")
    filled = [sheet for sheet in sheets if any(map(any, sheet.iter_rows(max_row=50, values_only=True)))] or sheets
    if len(filled) > 1:
        context.warnings.add(
            f"Only the sheet '{filled[0].title}' was read, of {names}. --set data_config=NAME picks one."
        )
    return filled[0]


def _cell_text(cell: "Cell | MergedCell") -> str:
    """Return a cell as text, keeping the number formats that change its meaning: 007, 1.50 and 15%."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        if pattern := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
            whole, decimals, percent = pattern.groups(default="")
            characters = len(f"{whole}.{decimals}" if decimals else whole)
            return f"{value * (100 if percent else 1):0{characters}.{len(decimals)}f}{percent}"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")
