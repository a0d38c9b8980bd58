"""Group relative policy optimisation (Shao et al. 2024), with DAPO's mean over all of a step's tokens, as in TRL.

Each step samples anew, so the importance ratio is 1 and there is nothing to clip. The ratio still carries the gradient.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_engine.model.batch import MicroBatch
from finetune_engine.train.objectives.base import Objective

_EPSILON = 1e-4


@dataclass(frozen=True)
class Grpo(Objective):
    """Its constants are [trained tokens, 2]: the reply's advantage, and the reference's log-probability."""

    beta: float

    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        advantages, reference = batch.constant_columns()
        token_losses = -advantages
        if self.beta:
            log_ratios = reference - logprobs
            token_losses = token_losses + self.beta * (log_ratios.exp() - log_ratios - 1)
        return ((logprobs - logprobs.detach()).exp() * token_losses).sum()

    def token_weights(self, batch: MicroBatch) -> torch.Tensor | None:
        return None if self.beta else -batch.constant_columns()[0]


def group_advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Standardise the rewards within each group. Both shapes are [groups, group size]."""
    differences = rewards - rewards[:, :1]  # Equal rewards then give exactly zero.
    centred = differences - differences.mean(1, keepdims=True)
    return np.asarray(centred / (centred.std(1, ddof=1, keepdims=True) + _EPSILON))
