"""Supervised fine-tuning: the mean cross-entropy of the trained tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.model.batch import MicroBatch, TokenizedExample
from finetune_engine.train.objectives.base import Objective


class Sft(Objective):
    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        return -logprobs.sum()

    def normaliser(self, examples: Sequence[TokenizedExample]) -> int:
        return sum(int(np.count_nonzero(labels[1:] != IGNORE_INDEX)) for _, labels in examples)

    def token_weights(self, batch: MicroBatch) -> torch.Tensor:
        return torch.full(batch.labels.shape, -1.0, device=batch.labels.device)
