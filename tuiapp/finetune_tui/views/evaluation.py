"""These views compare a tuned model with its base model."""

from pathlib import Path

from rich.console import Group
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.evaluation import EvalExample, EvalReport
from finetune_engine.util.units import plural
from finetune_tui.text import literal

_METRICS = (
    # The label, the field and its format.
    ("Loss", "loss", ".3f"),
    ("Perplexity", "perplexity", ",.2f"),
    ("Exact replies", "exact_match", ".1%"),
    ("Replies that stop", "stop_rate", ".1%"),
    ("Loss on general text", "general_loss", ".3f"),
)


def scores_view(report: EvalReport) -> Group:
    """Return the summary, a table of both models' scores, and the notices."""
    source = f"of {Path(report.data).name}" if report.data else "held out"
    table = Table(box=None, pad_edge=False)
    table.add_column(literal(f"{plural(report.rows, 'example')} {source}"))
    table.add_column("Base", justify="right", min_width=10)
    table.add_column("Tuned", justify="right", min_width=10, style="bold")
    for label, field, format_spec in _METRICS:
        values = [getattr(scores, field) for scores in (report.base, report.tuned)]
        if values != [None, None]:
            table.add_row(label, *("not finite" if value is None else format(value, format_spec) for value in values))
    return Group(
        literal(report.summary, "bold"), "", table, *(literal(f"! {notice}", "yellow") for notice in report.notices)
    )


def replies_view(example: EvalExample) -> Table:
    """Return an example's prompt and reference, with the reply of each model."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Prompt", literal(example.prompt))
    table.add_row("Reference", literal(example.reference))
    table.add_row(
        Text("Tuned ✓" if example.is_exact else "Tuned"),
        literal(example.tuned, "green" if example.is_exact else "yellow"),
    )
    table.add_row("Base", literal(example.base, "dim"))
    return table
