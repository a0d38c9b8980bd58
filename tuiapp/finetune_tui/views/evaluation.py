"""These views compare a tuned model with its base model."""

from pathlib import Path

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.evaluation import EvalExample, EvalReport
from finetune_engine.contract.events import format_number
from finetune_engine.contract.score_labels import SCORE_LABELS
from finetune_engine.util.units import plural
from finetune_tui.text import literal, rows_view
from finetune_tui.views.task_scores import task_views

_WORST_EXAMPLES_SHOWN = 3
_WEAKEST_CLASSES_DRAWN = 15
_WEAKEST_NAMED = 5
_LOSSES = ("loss", "perplexity", "general_loss")
"""One of these that has no value was not finite, except that a run with a reward measures only the last."""


def evaluation_view(report: EvalReport) -> Group:
    """Return the verdict, the scores, the task's pictures and the worst examples, one below the other."""
    parts: list[RenderableType] = [literal(report.summary, "bold"), "", scores_view(report)]
    for title, view in task_views(report.tuned, _WEAKEST_CLASSES_DRAWN).items():
        parts += [Rule(title), view]
    for example in report.examples[:_WORST_EXAMPLES_SHOWN]:
        parts += [Rule(f"Among the worst: row {example.row}"), replies_view(example, report.base_name)]
    return Group(*parts)


def plain_evaluation_view(report: EvalReport) -> Text:
    """Return the verdict, the scores and the weakest labels or fields as sentences, for a log or a screen reader."""
    lines = [report.summary]
    for name, base, tuned, examples in _score_rows(report):
        lines.append(f"  {name}: {tuned}, against {base}" + (f" (examples: {examples})" if examples else ""))
    lines += [f"  {line}" for line in _baseline_lines(report)]
    scores = report.tuned
    parts = [(one.recall, one.label, one.support) for one in scores.per_class or [] if one.support]
    parts += [
        (share, field, (scores.field_rows or {})[field]) for field, share in (scores.field_accuracy or {}).items()
    ]
    if weakest := [f"{name} ({round(share * rows)} of {rows})" for share, name, rows in sorted(parts) if share < 1]:
        lines.append(f"Weakest: {', '.join(weakest[:_WEAKEST_NAMED])}")
    return literal("\n".join(lines))


def _score_rows(report: EvalReport) -> list[tuple[str, str, str, str]]:
    """Return each score's name, its value for the base and the tuned model, and the examples that it was taken on."""
    both = (report.base, report.tuned)
    measured: tuple[str, ...] = _LOSSES if report.tuned.reward is None else _LOSSES[-1:]
    measured = measured if report.base_name == "Base" else ()  # An encoder has no loss on text.
    rows = []
    for field, (label, number_format) in SCORE_LABELS.items():
        values = [getattr(scores, field) for scores in both]
        if values != [None, None] or field in measured:
            missing = "not finite" if field in _LOSSES else "n/a"
            base, tuned = (missing if value is None else format(value, number_format) for value in values)
            sizes = dict.fromkeys(f"{scores.sample_sizes[field]:,}" for scores in both if field in scores.sample_sizes)
            rows.append((label, base, tuned, " and ".join(sizes)))
    for name in report.tuned.source_losses:
        base, tuned = (format_number(scores.source_losses[name]) for scores in both)
        rows.append((f"Loss on {name}", base, tuned, f"{report.tuned.sample_sizes[f'source_losses.{name}']:,}"))
    return rows


def scores_view(report: EvalReport) -> Table:
    """Return a table of both models' scores."""
    source = f"of {Path(report.data).name}" if report.data else "held out"
    table = Table(box=None, pad_edge=False)
    table.add_column(literal(f"{plural(report.rows, 'example')} {source}"))
    table.add_column(report.base_name, justify="right", min_width=10)
    table.add_column("Tuned", justify="right", min_width=10, style="bold")
    table.add_column("Examples", justify="right", style="dim")
    for row in _score_rows(report):
        table.add_row(*map(literal, row))
    table.caption_justify = "left"
    table.caption = literal("\n".join(_baseline_lines(report))) if report.baselines else None
    return table


def _baseline_lines(report: EvalReport) -> list[str]:
    if report.comparison is None:
        return []
    label, style = SCORE_LABELS[report.comparison.metric]
    return [
        f"{one.name}: {label} {one.score:{style}}"
        + (f" ({one.interval[0]:{style}} to {one.interval[1]:{style}})" if one.interval else "")
        for one in report.baselines
    ]


def replies_view(example: EvalExample, base_name: str = "Base") -> Table:
    """Return an example's prompt and reference, with the reply of each model."""
    is_right = example.is_exact if example.is_right is None else example.is_right
    reply = literal(example.tuned, "green" if is_right else "yellow")
    if example.confidence is not None:
        reply.append(f"  confidence {example.confidence:.0%}", "dim")
    rows = [("Prompt", example.prompt), *([("Reference", example.reference)] if example.reference else [])]
    return rows_view([*rows, ("Tuned ✓" if is_right else "Tuned", reply), (base_name, literal(example.base, "dim"))])
