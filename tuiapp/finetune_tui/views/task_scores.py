"""These views draw the scores of a classifier and of an extractor. They can be read without colour."""

from collections import Counter
from string import ascii_uppercase

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.evaluation import ClassScore, ConfidenceThreshold, Confusion, Scores, Unattended
from finetune_tui.text import literal
from finetune_tui.views.bars import bar

_MAX_NAME_WIDTH = 34
_HEAT_MAP_CLASSES = 8
_CELL_WIDTH = 4
_LISTED_CONFUSIONS = 10
_SHADES = " ░▒▓█"


def task_views(scores: Scores, max_classes: int | None = None) -> dict[str, RenderableType]:
    """Return the pictures that the task has, by their titles."""
    views: dict[str, RenderableType] = {}
    if scores.per_class:
        views["Classes"] = _classes_view(scores.per_class, max_classes)
    if scores.per_class and scores.confusions is not None:
        views["Confusions"] = _confusions_view(scores.per_class, scores.confusions)
    if scores.by_confidence:
        views["Confidence"] = Group(
            *map(_unattended_line, scores.unattended or ()), _confidence_view(scores.by_confidence)
        )
    if scores.field_accuracy and scores.field_rows:
        views["Fields"] = _fields_view(scores.field_accuracy, scores.field_rows)
    return views


def _classes_view(classes: list[ClassScore], max_classes: int | None) -> Table:
    """Return a bar of each class's recall, the lowest first. A class with no rows has none, and comes last."""
    table = _bar_table("Class, weakest first", "Recall", "Right", "Precision")
    weakest = sorted(classes, key=lambda one: (not one.support, one.recall, -one.support))[:max_classes]
    for one in weakest:
        right = f"{_right_rows(one):,} of {one.support:,}"
        table.add_row(literal(one.label), bar(one.recall, 1, _colour(one.recall)), right, f"{one.precision:.0%}")
    if len(weakest) < len(classes):
        table.caption = f"{len(classes) - len(weakest):,} more classes are in `eval --json`."
    return table


def _confusions_view(classes: list[ClassScore], confusions: list[Confusion]) -> RenderableType:
    """Return a heat map of the classes in the commonest confusions, above a list of those confusions."""
    if not confusions:
        return Text("No class was taken for another.")
    by_label = {one.label: one for one in classes}
    confused = [label for one in confusions for label in (one.label, one.predicted)]
    labels = list(dict.fromkeys([*confused, *by_label]))[:_HEAT_MAP_CLASSES]
    counts = Counter({(one.label, one.predicted): one.count for one in confusions})
    counts.update({(one.label, one.label): _right_rows(one) for one in classes})

    heat_map = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    heat_map.add_column("Reference ↓  Predicted →", no_wrap=True, max_width=_MAX_NAME_WIDTH - 4)
    # Labels head their own columns if they fit. Longer ones get letters, since a number could pass for a label.
    are_short = all(cell_len(label) <= _CELL_WIDTH for label in labels)
    heads = labels if are_short else ascii_uppercase[: len(labels)]
    for head in heads:
        heat_map.add_column(literal(head), justify="right", min_width=_CELL_WIDTH, no_wrap=True)
    for head, label in zip(heads, labels, strict=True):
        cells = (_heat_cell(counts[label, other], by_label[label].support, label == other) for other in labels)
        heat_map.add_row(literal(label if are_short else f"{head} {label}"), *cells)

    listed = Table.grid(padding=(0, 1))
    listed.add_column(justify="right", style="bold")
    for one in confusions[:_LISTED_CONFUSIONS]:
        listed.add_row(
            f"{one.count:,}", Text.assemble(literal(one.label), (" taken for ", "dim"), literal(one.predicted))
        )
    return Group(heat_map, "", listed)


def _heat_cell(count: int, support: int, is_right: bool) -> Text:
    """Return a count after a block whose shade is the count's share of its row."""
    if not count:
        return Text("·", "dim")
    shade = _SHADES[max(1, round(count / support * (len(_SHADES) - 1)))]
    return Text(f"{count}".rjust(_CELL_WIDTH, shade), "green" if is_right else "red")


def _unattended_line(found: Unattended) -> Text:
    if found.confidence is None:
        return Text(f"No rows are shown to be {found.accuracy:.0%} accurate.")
    share = f"{found.share:.0%} of the rows could go unchecked"
    return Text(f"At {found.accuracy:.0%} accuracy, {share}: confidence {found.confidence:.2%} and up.", "bold")


def _confidence_view(thresholds: list[ConfidenceThreshold]) -> Table:
    """Return how many rows each threshold keeps, and how accurate those are."""
    table = _bar_table("Confidence at least", "Share of the rows", "Rows", "Accuracy")
    table.caption = "Pick the lowest confidence that is accurate enough for you, and check the rows below it by eye."
    for one in thresholds:
        accuracy = "" if one.accuracy is None else f"{one.accuracy:.1%}"
        table.add_row(f"{one.confidence:.0%}", bar(one.rows, thresholds[0].rows, "cyan"), f"{one.rows:,}", accuracy)
    return table


def _fields_view(accuracies: dict[str, float], rows: dict[str, int]) -> Table:
    table = _bar_table("Field, weakest first", "", "Right", "Accuracy")
    for field, accuracy in sorted(accuracies.items(), key=lambda item: item[1]):
        right = f"{round(accuracy * rows[field]):,} of {rows[field]:,}"
        table.add_row(literal(field), bar(accuracy, 1, _colour(accuracy)), right, f"{accuracy:.0%}")
    return table


def _bar_table(name: str, bar_heading: str, *figures: str) -> Table:
    table = Table(box=None, pad_edge=False, caption_justify="left")
    table.add_column(name, no_wrap=True, max_width=_MAX_NAME_WIDTH)
    table.add_column(bar_heading, max_width=40)
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    return table


def _right_rows(score: ClassScore) -> int:
    return round(score.recall * score.support)


def _colour(share: float) -> str:
    return "green" if share >= 0.8 else "yellow" if share >= 0.6 else "red"
