"""These views show the rows that an audit suspects."""

from pathlib import Path

from rich.table import Table

from finetune_engine.contract.audit import AuditReport, CorrectionReport, Suspect
from finetune_engine.util.units import plural
from finetune_tui.text import literal

_CELL_CHARACTERS = 200


def audit_summary(report: AuditReport) -> str:
    return f"Of {plural(report.rows, 'row')}, these {len(report.suspects):,} are the likeliest to be wrong."


def place_of(suspect: Suspect) -> str:
    return f"{suspect.file}, row {suspect.row}" if suspect.file else f"row {suspect.row}"


def suspects_view(suspects: list[Suspect]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("Where", "Prompt", "The data says", "The model suggests"):
        table.add_column(title, overflow="fold")
    for suspect in suspects:
        cells = (place_of(suspect), suspect.prompt, suspect.reference, suspect.suggested)
        table.add_row(*(literal(_shortened(cell)) for cell in cells))
    return table


def suspect_view(suspect: Suspect) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Prompt", literal(suspect.prompt))
    table.add_row("The data says", literal(suspect.reference))
    table.add_row("The model suggests", literal(suspect.suggested, "cyan"))
    return table


def correction_lines(report: CorrectionReport) -> list[str]:
    """Return a line on what was written, and then the notices."""
    return [
        f"Wrote {plural(report.rows, 'row')} to {Path(report.out).name}. Your own file is unchanged.",
        *report.notices,
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}…"
