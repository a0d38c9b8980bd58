"""The module that strategies wrap: a micro-batch in, its summed loss out."""

from typing import Any

import torch

from finetune_engine.reports import UNTRAINED
from finetune_engine.train.batching import MicroBatch


class SummedLoss(torch.nn.Module):
    """The sum, not the mean: only the whole step knows how many trained tokens to divide by."""

    def __init__(self, model: Any, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.compute_dtype = compute_dtype

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        is_mixed = self.compute_dtype != torch.float32
        with torch.autocast(batch.input_ids.device.type, self.compute_dtype, enabled=is_mixed):
            logits = self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False).logits
        logits, targets = logits.flatten(0, 1), batch.targets.flatten()
        if not batch.has_fixed_shape:
            trained = targets != UNTRAINED
            logits, targets = logits[trained], targets[trained]
        return torch.nn.functional.cross_entropy(logits.float(), targets, ignore_index=UNTRAINED, reduction="sum")
