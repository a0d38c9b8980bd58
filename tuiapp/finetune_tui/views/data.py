"""These views show the data report."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.objectives import OBJECTIVES
from finetune_engine.contract.reports import DataReport, LabelCount, ShownExample, ShownSequence, SourceReport, Span
from finetune_engine.contract.tasks import (
    TASKS,
    job_for,
)
from finetune_engine.util.units import escape_controls, plural
from finetune_tui.text import literal
from finetune_tui.views.bars import bar

TRAINED_STYLE = "bold underline green"
"""Underlined as well, so that it shows without colour."""
_AVOIDED_STYLE = "underline red"
_MAX_SHOWN_CHARS = 20_000
_ROLE_NAMES = {"response": "reply", "rejected": "rejected reply", "is_good": "good or bad"}


def summary_rows(report: DataReport) -> list[tuple[str, str]]:
    """Return the name and the text of each line of the summary."""
    rows = f"{report.rows_read:,} read, {report.rows_used:,} used, {len(report.dropped):,} dropped"
    share = report.trained_tokens / max(1, report.tokens)
    amounts = f"{report.tokens:,} in {plural(report.example_count, 'example')}"
    if not OBJECTIVES[report.objective].samples_replies:  # It trains on replies that do not exist yet.
        amounts += f"; {share:.0%} are in replies" if TASKS[report.task].has_replies else ""
    so_far = "" if report.complete else " so far"
    lines = [
        *_source_rows(report),
        ("Job", _job_text(report)),
        ("Rows", f"{rows}, {plural(report.duplicates, 'duplicate')}{so_far}"),
        (report.unit.capitalize(), f"{amounts}; the longest has {report.longest:,}"),
    ]
    if report.shared_fraction >= 0.01 and report.unit == "tokens":
        lines.append(("Saving", f"Examples begin alike, which spares {report.shared_fraction:.0%} of the work"))
    return lines


def _source_rows(report: DataReport) -> list[tuple[str, str]]:
    if len(report.sources) == 1:
        return [("Reads", _format_text(report.sources[0]))]
    rows = []
    for number, source in enumerate(report.sources, 1):
        amount = f"{source.rows_used:,} of {plural(source.rows_read, 'row')}"
        share = f"{source.weighted_count / max(1, report.example_count):.0%} of the mix"
        if source.weighted_count != source.example_count:
            share += f", each example {source.weighted_count / source.example_count:.2g} times"
        rows.append((f"Source {number}", f"{source.name}: {amount}, {share}; {_format_text(source)}"))
    return rows


def _format_text(source: SourceReport) -> str:
    roles = ", ".join(f"{_ROLE_NAMES.get(role, role)} from '{column}'" for role, column in source.roles.items())
    encoding = f" ({source.encoding})" if source.encoding else ""
    return (roles or f"the {source.format.replace('_', ' ')} format") + encoding


def labels_view(labels: list[LabelCount], limit: int) -> Table:
    """Return a bar for each label's count. Of more than `limit` labels, the commonest and the rarest are shown."""
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", no_wrap=True, max_width=34)
    table.add_column()
    table.add_column(justify="right")
    hidden = range(limit // 2, len(labels) - limit // 2)
    for index, label in enumerate(labels):
        if index not in hidden:
            table.add_row(literal(label.label), bar(label.count, labels[0].count, "cyan", 32), f"{label.count:,}")
        elif index == hidden.start:
            table.add_row(Text(f"{len(hidden):,} more", "dim"))
    return table


def _job_text(report: DataReport) -> str:
    title = job_for(report.objective, report.task).title
    if not (objective := OBJECTIVES[report.objective]).imitates_replies:
        return f"{title}, by {objective.title}"
    if not report.labels:
        return title
    rarest = report.labels[-1]
    return f"{title}: {len(report.labels):,} of them, the rarest {rarest.label[:24]} ({rarest.count:,})"


def histogram_view(report: DataReport) -> Table:
    """Return a bar for each range of example lengths. Those past `max_length` are red."""
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", no_wrap=True)
    table.add_column()
    table.add_column(justify="right")
    tallest = max(group.count for group in report.histogram)
    start = 1
    for group in report.histogram:
        colour = "red" if group.up_to > report.max_length else "cyan"
        note = "← max_length" if group.up_to == report.max_length and report.unit == "tokens" else ""
        table.add_row(f"{start:,}–{group.up_to:,}", bar(group.count, tallest, colour, 32), f"{group.count:,}", note)
        start = group.up_to + 1
    return table


def example_view(example: ShownExample, objective: str, brackets: bool = False) -> Text:
    """Return an example as the model sees it. `brackets` marks the trained text where there are no styles."""
    if example.rejected and OBJECTIVES[objective].learns_preferences:
        prompt, chosen, rejected = _pair_parts(example, example.rejected, brackets)
        return Text.assemble(prompt, ("\nChosen: ", "bold"), chosen, ("\nRejected: ", "bold"), rejected)
    text = _spans_view(example.spans, brackets, _AVOIDED_STYLE if example.is_good is False else TRAINED_STYLE)
    if example.is_good is not None:
        return Text.assemble(("Good reply\n" if example.is_good else "Bad reply\n", "bold"), text)
    if example.reference is not None:
        return Text.assemble(text, ("\nReference: ", "bold"), literal(example.reference[:_MAX_SHOWN_CHARS]))
    return text


def example_page(example: ShownExample, objective: str) -> RenderableType:
    """Return an example for a screen, where a pair's chosen reply stands beside its rejected one."""
    if not (example.rejected and OBJECTIVES[objective].learns_preferences):
        return example_view(example, objective)
    prompt, *replies = _pair_parts(example, example.rejected, brackets=False)
    table = Table(box=None, expand=True, pad_edge=False)
    for heading in ("Chosen", "Rejected"):
        table.add_column(heading, ratio=1, overflow="fold")
    table.add_row(*replies)
    prompt.rstrip()
    return Group(prompt, table)


def _pair_parts(example: ShownExample, rejected: ShownSequence, brackets: bool) -> tuple[Text, Text, Text]:
    """Return the prompt and the two replies. Each sequence of a pair is its prompt's span and then its reply's."""
    return (
        _spans_view(example.spans[:-1], brackets, TRAINED_STYLE),
        _spans_view(example.spans[-1:], brackets, TRAINED_STYLE),
        _spans_view(rejected.spans[-1:], brackets, _AVOIDED_STYLE),
    )


def _spans_view(spans: list[Span], brackets: bool, trained_style: str) -> Text:
    text = Text()
    for span in spans:
        shown = escape_controls(span.text)
        if len(shown) > _MAX_SHOWN_CHARS:
            shown = f"{shown[: _MAX_SHOWN_CHARS // 2]} […] {shown[-_MAX_SHOWN_CHARS // 2 :]}"
        text.append(f"⟦{shown}⟧" if brackets and span.trained else shown, trained_style if span.trained else "dim")
    return text


def notices_view(notices: list[str]) -> Text:
    return Text("\n").join(literal(f"! {notice}", "yellow") for notice in notices)
