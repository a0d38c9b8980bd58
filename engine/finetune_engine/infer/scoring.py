"""Each example's loss, through the forward pass that training uses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_engine.reports import UNTRAINED
from finetune_engine.spec import LOGITS_AT_ONCE, Spec
from finetune_engine.train.batching import share_out, share_out_packed
from finetune_engine.train.forward.check import first_fault
from finetune_engine.train.forward.head import finish_logits
from finetune_engine.train.forward.inputs import MicroBatch, Row
from finetune_engine.train.forward.loss import SummedLoss


def summed_losses(
    model: Any, spec: Spec, dtype: torch.dtype, rows: Sequence[Row], on_progress: Callable[[float], None]
) -> NDArray[np.float64]:
    loss, sums = SummedLoss(model, dtype).eval(), np.zeros(len(rows))
    is_spread = len({parameter.device for parameter in model.parameters()}) > 1
    try:
        path = "plain" if is_spread or loss.device.type == "hpu" else spec.forward
        if path != "plain" and (fault := first_fault(loss, spec, rows[0][0][-32:])):
            path = fault[0]
        loss.take(path)
        sequences, budget = [ids for ids, _ in rows], spec.micro_batch_tokens
        (batches,) = (
            share_out_packed(sequences, 1, budget)
            if path == "packed"
            else share_out(list(map(len, sequences)), 1, budget)
        )
        for done, numbers in enumerate(batches):
            on_progress(done / len(batches))
            own = [rows[number] for number in numbers]
            each = _token_losses(loss, (MicroBatch.packed if path == "packed" else MicroBatch.padded)(own, loss.device))
            counts = [np.count_nonzero(labels[1:] != UNTRAINED) for _, labels in own]
            sums[numbers] = [part.sum().item() for part in each.double().cpu().split(counts)]
    finally:
        loss.take("plain")
    return sums


def _token_losses(loss: SummedLoss, batch: MicroBatch) -> torch.Tensor:
    def of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")

    if loss.path == "plain":
        logits = loss.run(batch).logits.flatten(0, 1)
        return of(logits[batch.places.to(logits.device)], batch.targets)
    hidden, head = loss.run_to_head(batch)[0], loss.model.get_output_embeddings()
    size = max(1, LOGITS_AT_ONCE["cpu" if hidden.is_cpu else "card"] // loss.text_config.vocab_size)
    chunks = zip(hidden.split(size), batch.targets.split(size), strict=True)
    return torch.cat([of(finish_logits(loss.text_config, head(rows)), targets) for rows, targets in chunks])
