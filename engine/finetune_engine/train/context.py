"""What the trainer and its objective share: a rank's model, data and devices, and the passes that learn nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import TypeVar

from finetune_engine.contract.example import Example
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.shuffle import step_indices
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.data.tokens.prepare import RunData
from finetune_engine.hardware.device import release_cached_memory
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.batcher import Batcher
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.checkpointing import set_activation_checkpointing
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.failures import is_out_of_memory, next_oom_fallback
from finetune_engine.train.kernel_guard import KernelGuard
from finetune_engine.train.optimizer import OptimizerWrapper
from finetune_engine.train.telemetry import Reporter
from finetune_engine.util.units import ceil_div

EVALUATING = "Evaluating"

Indices = NDArray[np.intp]
Result = TypeVar("Result")
ModelType = TypeVar("ModelType", bound=Model, default=CausalLM)


class ExampleValues(NamedTuple):
    """One number for each of the examples that a rank has run. Both arrays are [examples]."""

    indices: Indices
    values: NDArray[np.float32]


@dataclass
class ExampleSums:
    """Collects those numbers on the device, so that no micro-batch waits for them."""

    _indices: list[int] = field(default_factory=list)
    _sums: list[torch.Tensor] = field(default_factory=list)

    def add(self, indices: list[int], batch: MicroBatch, token_values: torch.Tensor) -> None:
        """Add the sums of `token_values` [trained tokens] for a micro-batch, whose examples have these indices."""
        sums = batch.sum_by_example(token_values, len(indices))
        self._indices += indices + [-1] * (len(sums) - len(indices))
        self._sums.append(sums)

    def on_device(self) -> torch.Tensor:
        """Return all the sums, with those of padding rows. Shape [sums]."""
        return torch.cat(self._sums)

    def to_host(self, copy: NDArray[np.float32] | None = None) -> ExampleValues:
        """Return the examples' numbers. This waits for the device, unless it is given a copy of `on_device`."""
        indices = np.array(self._indices, np.intp)
        sums = self.on_device().cpu().numpy() if copy is None else copy
        return ExampleValues(indices[indices >= 0], sums[indices >= 0])


class ExampleScores(NamedTuple):
    """How a model does on each of some examples. Both arrays are [examples]."""

    losses: NDArray[np.float64]
    """The cross-entropy, summed over the example's trained tokens."""
    is_exact: NDArray[np.bool_] | None
    """Whether the greedy reply has just the reference's tokens."""


@dataclass
class RunContext(Generic[ModelType]):
    """All ranks call each method together."""

    folder: RunFolder
    spec: Spec
    """The time budget, the search and an out-of-memory fallback each may replace it."""
    data: RunData
    renderer: Renderer
    stop_ids: list[int]
    model: ModelType
    optimizer: OptimizerWrapper
    strategy: Strategy
    reporter: Reporter
    guard: KernelGuard

    @property
    def total_steps(self) -> int:
        return self.spec.total_steps(len(self.data.train))

    def indices_of(self, step: int) -> Indices:
        """Return the indices of a step's training examples."""
        return step_indices(len(self.data.train), self.spec.batch_size, self.spec.seed, step)

    def first_epoch(self) -> list[Indices]:
        """Return the indices of each step in the first epoch, as far as the run goes."""
        steps = min(self.total_steps, ceil_div(len(self.data.train), self.spec.batch_size))
        return [self.indices_of(step) for step in range(1, steps + 1)]

    @property
    def batcher(self) -> Batcher:
        batcher = Batcher.for_spec(self.spec, self.model.mode.path, self.strategy.device)
        group_size = self.spec.objective_info.sequences_kept_together
        return self.strategy.share_of(replace(batcher, group_size=group_size))

    def micro_batches(self, examples: Sequence[Example]) -> list[MicroBatch]:
        return [batch for batch, _ in self.batcher.micro_batches(examples)]

    def forward_passes(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], MicroBatch]]:
        """Yield this rank's micro-batches, each after the indices that it scores, with the model in evaluation mode."""
        batcher = self.batcher
        self.model.eval()
        with self.model.fused_lora.casting_once():
            for indices in batcher.assign(examples):
                yield batcher.scored(indices), batcher.collate(examples, indices)
        self.model.train()

    @torch.no_grad()
    def score(
        self: "RunContext", examples: Examples, checks_replies: bool, activity: str | None = None
    ) -> ExampleScores:
        """Score the examples, and show `activity` meanwhile. The ranks share the work, and each gets all the scores."""
        losses = ExampleSums()
        mistakes = ExampleSums()
        by_length = np.argsort(examples.lengths, kind="stable")
        # No more examples are batched together than a step has, so that a run which can train can also evaluate.
        for start in range(0, len(examples), self.spec.batch_size):
            if activity:
                self.reporter.progress(activity, start / len(examples))
            chosen = by_length[start : start + self.spec.batch_size]
            for indices, batch in self.forward_passes(examples.take(chosen)):
                if checks_replies:
                    logprobs, argmax_ids = self.strategy.token_predictions(self.model, batch)
                    is_wrong = (argmax_ids != batch.labels) & (batch.labels != IGNORE_INDEX)
                    mistakes.add(chosen[indices].tolist(), batch, is_wrong.float())
                else:
                    logprobs = self.strategy.token_logprobs(self.model, batch, None)
                losses.add(chosen[indices].tolist(), batch, -logprobs)
        is_exact = self.gathered(mistakes.to_host(), len(examples)) == 0 if checks_replies else None
        return ExampleScores(self.gathered(losses.to_host(), len(examples)), is_exact)

    @torch.no_grad()
    def token_logprobs(self, examples: Sequence[Example]) -> list[NDArray[np.float32]]:
        """Return each example's log-probabilities [trained tokens], on every rank. They are batched as in a step."""
        passes = [
            (indices, self.strategy.token_logprobs(self.model, batch, None))
            for indices, batch in self.forward_passes(examples)
        ]
        own: dict[int, NDArray[np.float32]] = {}
        for indices, logprobs in passes:
            ends = np.cumsum([examples[index].trained_tokens for index in indices])
            own.update(zip(indices, np.split(logprobs.cpu().numpy(), ends), strict=False))
        gathered = {index: values for part in self.strategy.all_gather(own) for index, values in part.items()}
        return [gathered[index] for index in range(len(examples))]

    def summed_logprobs(self, examples: Sequence[Example]) -> NDArray[np.float64]:
        """Return each example's log-probability under the model as it now is. Shape [examples]."""
        by_token = self.retrying_out_of_memory(partial(self.token_logprobs, examples))
        return np.array([values.sum(dtype=np.float64) for values in by_token])

    def retrying_out_of_memory(self, work: Callable[[], Result]) -> Result:
        """Return what `work` returns. If it runs out of memory, do it again with settings that need less.

        All of training's passes go through here, so this is also where a hang is watched for.
        """
        while True:
            try:
                with self.guard.watching():
                    return work()
            except (RuntimeError, MemoryError) as error:
                can_checkpoint = self.model.model.supports_gradient_checkpointing
                longest = int(self.data.train.total_lengths.max()) + (self.spec.max_reply_tokens or 0)
                fallback = next_oom_fallback(self.spec, longest, can_checkpoint)
                if not is_out_of_memory(error) or fallback is None:
                    raise
                if self.spec.is_distributed:  # The others are waiting in a collective, so the supervisor starts anew.
                    self.folder.request_oom_fallback(fallback)
                    raise
            # This is outside the handler, whose traceback would keep the activations alive.
            self.optimizer.zero_grad()
            self.model.take_router_loss()
            release_cached_memory()
            self.spec = self.folder.apply_oom_fallback(fallback)
            self.model.train()
            set_activation_checkpointing(self.model, self.spec)
            self.reporter.notice(f"{fallback.notice} The gradients are the same.")

    def is_asked_to_stop(self) -> bool:
        """Return whether any rank has seen a request to stop."""
        return self.strategy.any_rank(self.folder.stop_requested())

    def gathered(self, own: ExampleValues, count: int) -> NDArray[np.float64]:
        """Return the values of all ranks' examples. Shape [examples]."""
        values = np.empty(count)
        for indices, part in self.strategy.all_gather(own):
            values[indices] = part
        return values
