"""A base model against its tuned self."""

from pathlib import Path

from rich.console import Group
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.evaluation import EvalExample, EvalReport
from finetune_engine.util.units import plural
from finetune_tui.text import literal

_ROWS = (
    ("Loss", "loss", ".3f"),
    ("Perplexity", "perplexity", ",.2f"),
    ("Exact replies", "exact_match", ".1%"),
    ("Replies that stop", "stop_rate", ".1%"),
    ("Loss on general text", "general_loss", ".3f"),
)


def scores_view(outcome: EvalReport) -> Group:
    source = f"of {Path(outcome.data).name}" if outcome.data else "held out"
    table = Table(box=None, pad_edge=False)
    table.add_column(literal(f"{plural(outcome.rows, 'example')} {source}"))
    table.add_column("Base", justify="right", min_width=10)
    table.add_column("Tuned", justify="right", min_width=10, style="bold")
    for label, field, form in _ROWS:
        values = [getattr(scores, field) for scores in (outcome.base, outcome.tuned)]
        if values != [None, None]:
            table.add_row(label, *("not finite" if value is None else format(value, form) for value in values))
    return Group(literal(outcome.summary, "bold"), "", table, *(literal(f"! {n}", "yellow") for n in outcome.notices))


def replies_view(example: EvalExample) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Prompt", literal(example.prompt))
    table.add_row("Wanted", literal(example.reference))
    table.add_row(
        Text("Tuned ✓" if example.is_exact else "Tuned"),
        literal(example.tuned, "green" if example.is_exact else "yellow"),
    )
    table.add_row("Base", literal(example.base, "dim"))
    return table
