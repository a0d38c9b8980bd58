"""The interface between the trainer and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.model.batch import MicroBatch, TokenizedExample
from finetune_engine.model.packing import Constants


class Objective(ABC):
    """Turns log-probabilities into a loss.

    A step's loss is the sum of `loss` over its micro-batches on all ranks, divided by one `normaliser`. So it does not
    depend on how the step's examples are batched.
    """

    group_size = 1
    """Each run of this many consecutive sequences must stay in one micro-batch. A preference pair sets 2."""

    @abstractmethod
    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        """Return the micro-batch's loss as a sum, not a mean. `logprobs` is [trained tokens]."""

    def normaliser(self, examples: Sequence[TokenizedExample], constants: Constants | None = None) -> int:
        """Return the count that these examples' summed loss is divided by. By default, it is their trained tokens."""
        return sum(int(np.count_nonzero(labels[1:] != IGNORE_INDEX)) for _, labels in examples)

    def share_of_normaliser(self, batch: MicroBatch) -> torch.Tensor | int:
        """Return a micro-batch's part of that count, which turns a mean over it into a sum."""
        return (batch.labels >= 0).sum()

    def reply_logprobs(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        """Return the log-probabilities [trained tokens], with 0 for any that are not of a reply."""
        return logprobs

    def token_weights(self, batch: MicroBatch) -> torch.Tensor | None:
        """Return the weights [trained tokens] if `loss` is a weighted sum of the log-probabilities, and otherwise None.

        Knowing them beforehand saves a trained head from computing its logits twice.
        """
        return None
