"""Each example's loss and likeliest tokens, through the forward pass that training uses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.sizes import logits_at_once
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities
from finetune_engine.model.batch import MicroBatch, Row
from finetune_engine.model.causal_lm import SummedLoss
from finetune_engine.model.ops.linear_cross_entropy import finish_logits
from finetune_engine.model.packing import share_out, share_out_packed
from finetune_engine.model.probe import PROBE_TOKENS, first_fault


class Scored(NamedTuple):
    loss: float
    """Summed over the trained tokens."""
    guesses: list[int]
    """For each of them, the token that the model finds likeliest after the true ones before it."""


def score(
    model: Any, spec: Spec, dtype: torch.dtype, rows: Sequence[Row], on_progress: Callable[[float], None]
) -> list[Scored]:
    loss, scored = SummedLoss(model, dtype).eval(), {}
    is_spread = len({parameter.device for parameter in model.parameters()}) > 1
    try:
        path = "plain" if is_spread or capabilities(loss.device).needs_fixed_shapes else spec.forward
        if path != "plain" and (fault := first_fault(loss, spec, rows[0][0][-PROBE_TOKENS:])):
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
            batch = (MicroBatch.packed if path == "packed" else MicroBatch.padded)(own, loss.device)
            counts = [np.count_nonzero(labels[1:] != IGNORE_INDEX) for _, labels in own]
            losses, guesses = (
                torch.cat(parts).cpu().split(counts) for parts in zip(*_chunks(loss, batch), strict=True)
            )
            for number, own_losses, own_guesses in zip(numbers, losses, guesses, strict=True):
                scored[number] = Scored(own_losses.double().sum().item(), own_guesses.tolist())
    finally:
        loss.take("plain")
    return [scored[number] for number in range(len(rows))]


def _chunks(loss: SummedLoss, batch: MicroBatch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The losses and guesses of its trained tokens."""

    def of(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        losses = torch.nn.functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
        return losses, logits.argmax(-1)

    if loss.path == "plain":
        logits = loss.run(batch).logits.flatten(0, 1)
        return [of(logits[batch.places.to(logits.device)], batch.targets)]
    hidden, head = loss.run_to_head(batch)[0], loss.model.get_output_embeddings()
    size = max(1, logits_at_once(capabilities(hidden.device).is_cpu) // loss.text_config.vocab_size)
    chunks = zip(hidden.split(size), batch.targets.split(size), strict=True)
    return [of(finish_logits(loss.text_config, head(rows)), targets) for rows, targets in chunks]
