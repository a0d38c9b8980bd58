"""Supervised fine-tuning: the mean cross-entropy of the trained tokens, and replay's pull towards the base model."""

from collections.abc import Sequence

import torch

from finetune_engine.model.batch import MicroBatch, TokenizedExample
from finetune_engine.model.packing import Constants
from finetune_engine.train.objectives.base import Objective

REPLAY_WEIGHT = 4
"""A replayed token's divergence counts this many times as much as the cross-entropy of one of the data's tokens."""


class Sft(Objective):
    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        return -logprobs.sum()

    def token_weights(self, batch: MicroBatch) -> torch.Tensor | None:
        return torch.full(batch.labels.shape, -1.0, device=batch.labels.device)


class SftWithReplay(Sft):
    """Adds an estimate of the KL divergence from the base model, on tokens that the base has sampled.

    The estimate is half the squared difference of the two log-probabilities (Schulman 2020, "Approximating KL
    Divergence"). Cross-entropy on those tokens has the same expected gradient near the base, but it is noisy even at
    the base, where this one is exactly zero.

    Its constants are [trained tokens, 2]: whether the token is replayed, and its log-probability under the base. A
    step without constants, such as a trial of the learning rate, is plain SFT.
    """

    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        if batch.constants is None:
            return super().loss(logprobs, batch)
        is_replayed, base_logprobs = batch.constant_columns()
        divergences = (logprobs - base_logprobs).square() / 2
        return torch.where(is_replayed.bool(), REPLAY_WEIGHT * divergences, -logprobs).sum()

    def normaliser(self, examples: Sequence[TokenizedExample], constants: Constants | None = None) -> int:
        """Return the count of the data's own trained tokens, so that the loss is on the scale of the held-out loss."""
        return super().normaliser(examples) - sum(int(rows[:, 0].sum()) for rows in constants or ())

    def share_of_normaliser(self, batch: MicroBatch) -> torch.Tensor | int:
        replayed = 0 if batch.constants is None else batch.constant_columns()[0].sum()
        return super().share_of_normaliser(batch) - replayed

    def token_weights(self, batch: MicroBatch) -> torch.Tensor | None:
        return super().token_weights(batch) if batch.constants is None else None
