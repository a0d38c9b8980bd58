"""The plain table that several screens and the notebook use."""

from collections.abc import Iterable

from rich.table import Table

from finetune_tui.text import literal


def rows_view(rows: Iterable[tuple[str, str]], spacing: int = 0) -> Table:
    """Return lines of text, each after its name, with this many empty lines between them."""
    table = Table.grid(padding=(0, 2, spacing, 0))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in rows:
        table.add_row(name, literal(text))
    return table
