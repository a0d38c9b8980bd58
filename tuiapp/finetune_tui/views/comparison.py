"""This view shows how runs rank on the same rows."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from finetune_engine.contract.comparison import CompareReport, metric_label
from finetune_tui.text import literal


def comparison_view(report: CompareReport, colours: Mapping[str, str] | None = None) -> Group:
    """Return the verdict, the runs from best to worst, and the notices. `colours` marks each run, by its path."""
    name, style = metric_label(report.metric)
    lines: list[RenderableType] = []
    for run in report.runs:
        score = "not finite" if run.score is None else format(run.score, style)
        interval = " to ".join(format(end, style) for end in run.interval or ())
        details = Text.assemble((f"{name} {score}", "bold"), f" (95% interval {interval})" if interval else "")
        details.append_text(literal(f"  {settings_text(run.settings)}", "dim"))
        title = Text.assemble(("● ", colours[run.run]) if colours else "", literal(Path(run.run).name))
        lines += [title, Padding.indent(details, 2)]
    notices = (literal(f"! {notice}", "yellow") for notice in report.notices)
    return Group(literal(report.summary, "bold"), *lines, *notices)


def settings_text(settings: Mapping[str, JsonValue]) -> str:
    """Return the settings that have a value, with each path cut to its last part."""
    parts = []
    for key, value in settings.items():
        if value is not None:
            items = [str(item) for item in (value if isinstance(value, list) else [value])]
            parts.append(f"{key}={','.join(Path(item).name if item.startswith('/') else item for item in items)}")
    return " ".join(parts)
