"""The learning rate of a step."""

import math

from finetune_engine.contract.spec import Spec


def learning_rate(spec: Spec, step: int, total_steps: int) -> float:
    """Steps count from 1, and none is wasted on a rate of zero."""
    if step <= spec.warmup_steps:
        return spec.learning_rate * step / spec.warmup_steps
    decayed = (step - 1 - spec.warmup_steps) / (total_steps - spec.warmup_steps)
    shapes = {"linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2, "constant": 1}
    return spec.learning_rate * shapes[spec.schedule]
