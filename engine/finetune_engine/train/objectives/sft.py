"""Supervised fine-tuning: the mean cross-entropy of the trained tokens."""

import torch

from finetune_engine.model.batch import MicroBatch
from finetune_engine.train.objectives.base import Objective


class Sft(Objective):
    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        return -logprobs.sum()

    def token_weights(self, batch: MicroBatch) -> torch.Tensor:
        return torch.full(batch.labels.shape, -1.0, device=batch.labels.device)
