"""Each example's loss and likeliest tokens, through the forward pass that training uses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import Spec
from finetune_engine.model.batch import TokenizedExample
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.packing import Batcher


class ExampleScore(NamedTuple):
    loss: float
    """The cross-entropy, summed over the example's trained tokens."""
    argmax_ids: list[int]
    """For each trained token, the token that the model finds likeliest after the true ones before it."""


def score(
    model: CausalLM, spec: Spec, examples: Sequence[TokenizedExample], on_progress: Callable[[float], None]
) -> list[ExampleScore]:
    """Score examples in the model's current forward mode, in micro-batches of the size that the run trained with."""
    batcher = Batcher.for_spec(spec, model.mode.path, model.device)
    assignment = batcher.assign([ids for ids, _ in examples])
    scores = {}
    for done, indices in enumerate(assignment):
        on_progress(done / len(assignment))
        batch = batcher.collate(examples, indices)
        logprobs, argmax_ids = (tensor.cpu() for tensor in model.token_predictions(batch))
        owners = torch.where(batch.labels == IGNORE_INDEX, -1, batch.example_indices).cpu()
        for position, index in enumerate(indices):
            is_own = owners == position
            scores[index] = ExampleScore(-logprobs[is_own].double().sum().item(), argmax_ids[is_own].tolist())
    return [scores[index] for index in range(len(examples))]


def mean_token_loss(scores: Sequence[ExampleScore]) -> float:
    return sum(one.loss for one in scores) / sum(len(one.argmax_ids) for one in scores)
