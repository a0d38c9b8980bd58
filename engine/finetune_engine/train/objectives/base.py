"""The interface between the trainer and an objective. `contract/objectives.py` registers each one."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

import torch

from finetune_engine.contract.example import Example
from finetune_engine.contract.spec import Spec
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.scoring.findings import Findings
from finetune_engine.model.batch import MicroBatch
from finetune_engine.tasks.base import EvalCase, TaskFacts
from finetune_engine.train.context import ExampleValues, Indices, ModelType, RunContext
from finetune_engine.train.state import EvalResult, TrainState


class Objective(ABC, Generic[ModelType]):
    """Chooses what a step trains on, turns log-probabilities into a loss, and measures the model in its own terms.

    A step's loss is the sum of `loss` over its micro-batches on all ranks, divided by one `normaliser`. So it does not
    depend on how the step's examples are batched. All ranks call each method together.
    """

    unmeasured_share = 0.0
    """The work that a step needs beforehand, as a share of its own time. A time budget allows for it."""

    def __init__(self, run: RunContext[ModelType]) -> None:
        self.run = run

    def prepare(self, deadline: float) -> bool:
        """Do what needs the initial weights, before a checkpoint replaces them. Return False if asked to stop."""
        return True

    def begin(self) -> bool:
        """Do what comes before step 1, once the number of steps is settled. Return False if asked to stop."""
        return True

    def prepare_step(self, step: int) -> bool:
        """Do what only some steps need beforehand, and is no part of their time. Return False if asked to stop."""
        return True

    def examples_for(self, step: int) -> list[Example]:
        """Return what a step trains on. It depends only on the spec, the step's number and the model's weights."""
        return self.examples_of_rows(self.run.indices_of(step))

    @abstractmethod
    def examples_of_rows(self, indices: Indices) -> list[Example]:
        """Return these rows' examples without running the model. What it would write is as large as it could be."""

    def trial_examples(self, rows: Examples, step: int) -> list[Example]:
        """Return what a step would train on if these were the run's rows. An objective with `search` needs this."""
        raise NotImplementedError

    @abstractmethod
    def loss(self, logprobs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        """Return the micro-batch's loss as a sum, not a mean. `logprobs` is [trained tokens]."""

    def normaliser(self, examples: Sequence[Example]) -> int:
        """Return the count that these examples' summed loss is divided by. By default, it is their trained tokens."""
        return sum(example.trained_tokens for example in examples)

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

    def record(self, step: int, losses: ExampleValues) -> dict[str, float]:
        """Take note of a step, given the cross-entropy of this rank's examples, and return its metrics."""
        return {}

    @abstractmethod
    def evaluate(self, state: TrainState) -> EvalResult:
        """Measure the model on the held-out examples, and report that with some samples."""

    @property
    def held_out_tokens(self) -> int:
        """An evaluation takes about as long as a forward pass over this many tokens."""
        return int(self.run.data.held_out.total_lengths.sum())

    @staticmethod
    def compare_with_base(models: RunModels, facts: TaskFacts, cases: Sequence[EvalCase]) -> Findings:
        """Return what `eval` finds of a run. An objective that imitates replies is scored by its task instead."""
        raise NotImplementedError

    def flush(self) -> None:
        """Write whatever belongs with a checkpoint."""

    def close(self) -> None:
        """End the run's use of this."""


def objective_class(spec: Spec) -> type[Objective]:
    found: type[Objective] = pkgutil.resolve_name(spec.objective_info.implementation)
    return found
