"""Seeded samples of the examples: `data_fraction` and the held-out set."""

import numpy as np

from finetune_engine.data.examples import Examples
from finetune_engine.data.shuffle import shuffled

# Epochs number their draws from 0.
_SAMPLE_DRAW = 2**32 - 1
_HELD_OUT_DRAW = 2**32 - 2


def sample(examples: Examples, count: int, seed: int) -> Examples:
    if count == len(examples):
        return examples
    return examples.select(np.sort(shuffled(np.arange(len(examples)), seed, _SAMPLE_DRAW)[:count]))


def hold_out(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    """Training and held-out examples. Whole groups move, and never so many that none are left to train on."""
    room = min(max(1, round(len(examples) * fraction)), len(examples) - 1) if fraction else 0
    groups, sizes = np.unique(examples.index["group"], return_counts=True)
    held = []
    for at in shuffled(groups, seed, _HELD_OUT_DRAW):
        if room == 0:
            break
        if sizes[at] <= room:
            held.append(groups[at])
            room -= sizes[at]
    is_held = np.isin(examples.index["group"], np.array(held, np.uint64))
    return examples.select(~is_held), examples.select(is_held)


def without_prompts_of(held_out: Examples, train: Examples) -> Examples:
    return held_out.select(~np.isin(held_out.index["group"], train.index["group"]))
