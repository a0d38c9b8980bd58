"""These checks tell labels from other replies, and find what would keep a classifier from learning them."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.reports import LabelCount
from finetune_engine.data.formats.columns import join_names
from finetune_engine.data.records import warning_with_rows
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.tasks.replies import Replies
from finetune_engine.util.units import plural

MAX_LABELS = 2000
_MAX_SINGLETON_SHARE = 0.1
"""The share of examples whose label occurs only once estimates how often a new example would need a new label."""
MAX_NUMERIC_LABELS = 12
"""More distinct numbers than a rating scale has are taken as quantities, unless their column is named as a label."""
_MIN_EXAMPLES_PER_LABEL = 3
_MAX_LISTED_LABELS = 5
_MIN_TYPO_SIMILARITY = 0.9


def look_like_labels(counts: Counter[str], has_label_column: bool) -> bool:
    if len(counts) < 2:
        return False
    if has_label_column:
        return len(counts) <= counts.total() * 3 / 4
    if len(counts) > MAX_NUMERIC_LABELS and all(re.fullmatch(r"[\W\d]+", label) for label in counts):
        return False
    singletons = sum(count == 1 for count in counts.values())
    are_repeated = counts.total() >= _MIN_EXAMPLES_PER_LABEL * len(counts)
    return are_repeated and singletons <= _MAX_SINGLETON_SHARE * counts.total()


def count_labels(counts: Counter[str]) -> list[LabelCount]:
    """Return a classification task's labels, from the commonest to the rarest."""
    if len(counts) > MAX_LABELS:
        cause = f"It has {len(counts):,} different replies, and a classifier may have {MAX_LABELS:,} labels."
        raise InputError("The data does not suit the task", cause, "Leave task unset, or name the labels' column.")
    return [LabelCount(label=label, count=count) for label, count in counts.most_common()]


def label_warnings(examples: Examples, replies: Replies) -> Iterator[str]:
    """Yield the warnings on a classification task's examples, whose replies are its labels."""
    counts = replies.counts
    spellings = _spellings(counts)
    several = [variants for variants in spellings if len(variants) > 1]
    for variants in several[:_MAX_LISTED_LABELS]:
        yield f"The labels {join_names(variants)} differ only in spelling, and are trained as different labels."
    if unlisted := len(several[_MAX_LISTED_LABELS:]):
        yield f"There are several spellings of {plural(unlisted, 'more label')}."

    classes = {label: index for index, variants in enumerate(spellings) for label in variants}
    if rows := _rows_with_conflicting_labels(examples, [classes[label] for label in replies.texts]):
        yield warning_with_rows("The same prompt has different labels", len(rows), rows[:5])

    numbered = [count for label, count in counts.items() if label.removesuffix(".0").isdecimal()]
    unlabelled = counts["-1"] + counts["-1.0"]
    are_from_zero = len(numbered) == len(counts) - 1 > 1 and not counts.keys().isdisjoint(("0", "0.0"))
    # With just 0 and 1 beside it, a common -1 is the third step of a scale.
    if unlabelled and are_from_zero and (unlabelled < min(numbered) or len(numbered) > 2):
        yield (
            f"-1 is trained as a class ({plural(unlabelled, 'example')}). Beside classes that count from 0, it usually "
            "means no label: if so, remove those rows or empty their labels."
        )

    sizes = {variants[0]: sum(counts[label] for label in variants) for variants in spellings}
    if small := sorted((label for label in sizes if sizes[label] < _MIN_EXAMPLES_PER_LABEL), key=sizes.__getitem__):
        listed = ", ".join(f"'{label[:60]}' ({sizes[label]})" for label in small[:_MAX_LISTED_LABELS])
        more = ", …" if len(small) > _MAX_LISTED_LABELS else ""
        yield f"A class with fewer than {_MIN_EXAMPLES_PER_LABEL} examples is too small to learn: {listed}{more}."


def _spellings(counts: Counter[str]) -> list[list[str]]:
    """Group the labels that differ in case, in spacing, or by a typing error. Each group's commonest is first."""
    groups: dict[str, list[str]] = {}
    common: list[str] = []
    for label, count in counts.most_common():
        # A sign that is not between letters has a meaning, as in "A-", "-1" and "C++".
        key = re.sub(r"(?<=[^\W\d])[\s_-]+(?=\w)|[.!]$", "", label.casefold())
        if count >= _MIN_EXAMPLES_PER_LABEL:
            common.append(key)
        elif key not in groups and not re.search(r"\d", key):
            key = next(iter(difflib.get_close_matches(key, common, 1, _MIN_TYPO_SIMILARITY)), key)
        groups.setdefault(key, []).append(label)
    return list(groups.values())


def _rows_with_conflicting_labels(examples: Examples, classes: list[int]) -> list[int]:
    _, first_examples, groups = np.unique(examples.index["group"], return_index=True, return_inverse=True)
    conflicting_groups = groups[np.array(classes) != np.array(classes)[first_examples[groups]]]
    # A group has one first message, but its examples may still differ in their system prompts or in later turns.
    by_prompt: dict[tuple[int, str], list[int]] = {}
    for index in np.flatnonzero(np.isin(groups, conflicting_groups)).tolist():
        by_prompt.setdefault((groups[index], str(examples.eval_prompt(index).prompt_ids)), []).append(index)
    conflicts = [same for same in by_prompt.values() if len({classes[index] for index in same}) > 1]
    rows = examples.of_sequences("row")
    return sorted(int(rows[index]) for same in conflicts for index in same)
