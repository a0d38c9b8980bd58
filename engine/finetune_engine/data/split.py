"""This module draws seeded samples of the examples, for `data_fraction` and for the held-out set."""

import numpy as np

from finetune_engine.data.examples import Examples
from finetune_engine.data.shuffle import shuffled

# Each epoch's shuffle uses the epoch as its random stream, so these are taken from the other end of the range.
_SAMPLE_STREAM = 2**32 - 1
_HELD_OUT_STREAM = 2**32 - 2


def sample(examples: Examples, count: int, seed: int) -> Examples:
    """Return `count` random examples, in their original order."""
    if count == len(examples):
        return examples
    return examples.select(np.sort(shuffled(np.arange(len(examples)), seed, _SAMPLE_STREAM)[:count]))


def hold_out(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    """Return the training and the held-out examples.

    Examples with the same prompt move together, and at least one example is left to train on.
    """
    remaining = min(max(1, round(len(examples) * fraction)), len(examples) - 1) if fraction else 0
    groups, sizes = np.unique(examples.index["group"], return_counts=True)
    held_groups = []
    for index in shuffled(groups, seed, _HELD_OUT_STREAM):
        if remaining == 0:
            break
        if sizes[index] <= remaining:
            held_groups.append(groups[index])
            remaining -= sizes[index]
    is_held = np.isin(examples.index["group"], np.array(held_groups, np.uint64))
    return examples.select(~is_held), examples.select(is_held)


def without_prompts_of(held_out: Examples, train: Examples) -> Examples:
    """Return the held-out examples whose prompt does not occur in `train`."""
    return held_out.select(~np.isin(held_out.index["group"], train.index["group"]))
