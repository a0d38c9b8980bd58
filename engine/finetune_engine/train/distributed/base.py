"""The strategy for one process on one device, which is also the interface of every other strategy."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch

from finetune_engine.contract.example import TokenIds
from finetune_engine.contract.spec import Spec
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.batcher import Batcher
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.loading.placement import Placement
from finetune_engine.model.loading.save import StateDict
from finetune_engine.model.tuning.probe import Guard, Probe
from finetune_engine.train.optimizer import OptimizerWrapper, create_optimizer

Value = TypeVar("Value")
Notice = Callable[[str], None]


class Strategy:
    """Decides how the model is loaded, run, stepped and saved, and how ranks communicate."""

    rank = 0
    world_size = 1
    shard: int | None = 0
    """The number of the checkpoint shard that this rank writes, or None if it writes nothing."""
    ranks_can_work_alone = False
    """Whether every rank has a whole model and optimizer, with which it could take steps of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def placement(self, spec: Spec) -> Placement:
        """Return where and how the model is loaded."""
        return Placement.for_training(spec, self.device)

    def distribute(self, model: CausalLM, spec: Spec, notice: Notice) -> None:
        """Make the loaded model ready for forward and backward passes on this rank's device."""
        if spec.has_bf16_weights and spec.gradient_sum == "fp32":
            for parameter in model.parameters():
                parameter.grad_dtype = torch.float32

    def create_optimizer(self, model: CausalLM, spec: Spec, notice: Notice, guard: Guard) -> OptimizerWrapper:
        return create_optimizer(model, spec, notice, guard)

    def share_of(self, batcher: Batcher) -> Batcher:
        """Return the batcher of this rank's micro-batches, given that of a single process."""
        return replace(batcher, rank=self.rank, world_size=self.world_size)

    def token_logprobs(self, model: Model, batch: MicroBatch, token_weights: torch.Tensor | None) -> torch.Tensor:
        """Call `Model.token_logprobs`, through whatever this strategy has wrapped the model in."""
        return model.token_logprobs(batch, token_weights)

    def token_predictions(self, model: CausalLM, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        return model.token_predictions(batch)

    def backward(self, loss: torch.Tensor, loss_scale: float, is_last: bool) -> None:
        """Accumulate one micro-batch's scaled gradients. After a step's last one, they are the sum over all ranks."""
        (loss * loss_scale).backward()

    def discard_pending_gradients(self) -> None:
        """Drop what `backward` has held back for a last micro-batch that will not come."""

    def failing_together(self) -> AbstractContextManager[None]:
        """Return a context for start-up passes that may raise on any rank, and must leave none waiting for another.

        It is needed only where a pass itself communicates.
        """
        return nullcontext()

    def probe(self, model: CausalLM, spec: Spec, tokens: TokenIds, guard: Guard) -> Probe:
        """Return a probe whose checks end alike on all ranks."""
        return Probe(model, spec, tokens, self.all_gather, self.failing_together, guard)

    def full_state_dict(self, model: CausalLM) -> StateDict | None:
        """Return, on rank 0, the unsharded tensors to save. None means that the model's own are unsharded."""
        return None

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor on the device over all ranks, in place."""
        return tensor

    def all_gather(self, value: Value, in_background: bool = False) -> list[Value]:
        """Return every rank's value, on every rank. The ranks wait for each other for as long as it takes.

        The checkpoint threads gather `in_background`, in a group that no main thread uses.
        """
        return [value]

    def any_rank(self, flag: bool) -> bool:
        """Return whether a flag is set on any rank, so that all of them act alike."""
        return flag

    def barrier(self) -> None:
        self.all_gather(None)

    def close(self) -> None:
        """Shut down after a run that did not fail."""
