"""What each step gets: its examples and its learning rate. Both follow from the spec and the step's number alone."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.spec import Spec
from finetune_engine.data.shuffle import shuffled
from finetune_engine.util.units import ceil_div


def step_indices(example_count: int, batch_size: int, seed: int, step: int) -> NDArray[np.intp]:
    """Return the indices of a step's examples. Steps count from 1, and an epoch's last step may be smaller."""
    epoch, step_in_epoch = divmod(step - 1, ceil_div(example_count, batch_size))
    start = step_in_epoch * batch_size
    return _epoch_order(example_count, seed, epoch)[start : start + batch_size]


def learning_rate(spec: Spec, step: int, total_steps: int) -> float:
    """Return a step's learning rate. Steps count from 1, and none is wasted on a rate of zero."""
    if step <= spec.warmup_steps:
        return spec.learning_rate * step / spec.warmup_steps
    progress = (step - 1 - spec.warmup_steps) / (total_steps - spec.warmup_steps)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return spec.learning_rate * factors[spec.schedule]


@lru_cache(maxsize=1)
def _epoch_order(example_count: int, seed: int, epoch: int) -> NDArray[np.intp]:
    return shuffled(np.arange(example_count), seed, epoch)
