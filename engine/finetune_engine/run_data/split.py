"""Draws seeded samples of the examples, for `data_fraction`, the held-out split and `data_weights`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from finetune_engine.data.shuffle import shuffled
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.data.tokens.near_duplicates import group_near_duplicates

# Each epoch's shuffle uses the epoch as its random stream, so these are taken from the other end of the range.
_SAMPLE_STREAM = 2**32 - 1
_HELD_OUT_STREAM = 2**32 - 2


def sample(examples: Examples, count: int, seed: int) -> Examples:
    """Return `count` random examples, in their original order."""
    if count == len(examples):
        return examples
    return examples.select(sample_indices(len(examples), count, seed))


def sample_indices(total: int, count: int, seed: int) -> NDArray[np.intp]:
    """Return `count` random indices below `total`, in ascending order."""
    return np.sort(shuffled(np.arange(total), seed, _SAMPLE_STREAM)[:count])


def hold_out(
    examples: Examples,
    groups: NDArray[np.uint64],
    fraction: float,
    seed: int,
    labels: Sequence[str] | None,
    barred_groups: NDArray[np.uint64],
) -> tuple[Examples, Examples]:
    """Return the training and the held-out examples.

    Examples of one group move together; `groups` is [examples]. Each source gives its share, and keeps an example to
    train on. With each example's label, the split is stratified, and every label keeps an example to train on.
    `barred_groups` are never held out.
    """
    sources = examples.of_sequences("source")
    is_held = np.zeros(len(examples), np.bool_)
    for source in np.unique(sources):
        own = np.flatnonzero((sources == source) & ~is_held)
        wanted = max(1, round(np.count_nonzero(sources == source) * fraction)) if fraction else 0
        count = min(wanted - int(is_held[sources == source].sum()), len(own) - 1)
        own_labels = None if labels is None else [labels[index] for index in own.tolist()]
        is_held |= np.isin(groups, _choose_groups(groups[own], max(0, count), seed, own_labels, barred_groups))
    return examples.select(~is_held), examples.select(is_held)


def stratified_partitions(groups: NDArray[np.uint64], strata: Sequence[str], count: int, seed: int) -> NDArray[np.intp]:
    """Return each example's partition, of `count`. A group stays together, and each stratum is spread evenly."""
    distinct, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    order = sorted(shuffled(distinct, seed, _HELD_OUT_STREAM).tolist(), key=lambda group: strata[int(firsts[group])])
    return np.asarray((np.argsort(order) % count)[places])


def near_duplicate_groups(examples: Examples) -> NDArray[np.uint64]:
    """Return a group for each example, which it shares with its near duplicates. Shape [examples]."""
    groups: NDArray[np.uint64] = examples.index["group"].copy()
    has_prompt = ~examples.of_sequences("is_text")
    fields = map(examples.select(has_prompt).of_sequences, ("letters_hash", "match_hash", "signature"))
    groups[has_prompt] = group_near_duplicates(*fields)
    return groups


def _choose_groups(
    example_groups: NDArray[np.uint64],
    remaining: int,
    seed: int,
    labels: Sequence[str] | None,
    barred_groups: NDArray[np.uint64],
) -> NDArray[np.uint64]:
    """Return random groups that have at most `remaining` examples between them."""
    groups, group_indices, sizes = np.unique(example_groups, return_inverse=True, return_counts=True)
    order = shuffled(groups, seed, _HELD_OUT_STREAM)
    if labels is not None:
        order = _stratified(order, group_indices, labels)
    order = order[~np.isin(groups[order], barred_groups)]
    held_groups = []
    for index in order:
        if remaining == 0:
            break
        if sizes[index] <= remaining:
            held_groups.append(groups[index])
            remaining -= sizes[index]
    return np.array(held_groups, np.uint64)


def _stratified(order: NDArray[np.intp], group_indices: NDArray[np.intp], labels: Sequence[str]) -> NDArray[np.intp]:
    """Reorder shuffled groups so that any leading part has about each label's share. `group_indices` is [examples].

    For each label, the last group that has it is left out, so that it is trained on.
    """
    labels_by_group: dict[int, list[str]] = {}
    for group, label in zip(group_indices.tolist(), labels, strict=True):
        labels_by_group.setdefault(group, []).append(label)
    totals = Counter(labels)
    passed: Counter[str] = Counter()
    quantiles = {}
    for group in order.tolist():
        own = labels_by_group[group]
        quantile = (passed[own[0]] + len(own) / 2) / totals[own[0]]
        passed.update(own)
        if all(passed[label] < totals[label] for label in own):
            quantiles[group] = quantile
    return np.array(sorted(quantiles, key=quantiles.__getitem__), np.intp)


def weighted(examples: Examples, weights: Sequence[float] | None, seed: int) -> Examples:
    """Resample the examples to the sources' weights, keeping their number. Repeats are spread evenly in a source."""
    if not weights or not len(examples):
        return examples
    sources = examples.of_sequences("source")
    members = [np.flatnonzero(sources == source) for source in range(len(weights))]
    cumulative_weights = np.cumsum([weight * bool(len(own)) for weight, own in zip(weights, members, strict=True)])
    counts = np.diff(np.round(cumulative_weights / cumulative_weights[-1] * len(examples)), prepend=0).astype(int)
    chosen = []
    for own, count in zip(members, counts.tolist(), strict=True):
        if len(own):
            copies, remainder = divmod(count, len(own))
            chosen += [np.tile(own, copies), own[sample_indices(len(own), remainder, seed)]]
    return examples.select(np.sort(np.concatenate(chosen)))
