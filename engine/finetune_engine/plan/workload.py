"""The data as memory and time see it."""

import math
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from finetune_engine.contract.reports import DataReport
from finetune_engine.contract.sizes import SHARED_TOKENS_FOR_ONE, SHARING_BATCH
from finetune_engine.contract.spec import Spec

_EXAMPLES_WITHOUT_DATA = 10_000


class MicroBatchSize(NamedTuple):
    tokens: float
    """Those that go through the layers."""
    attended: float
    """Those that attention holds keys for: a shared token counts once for each example."""
    follows_another: bool = False
    """Whether the gradients of an earlier one are already there."""


class Workload(BaseModel):
    model_config = ConfigDict(frozen=True)

    examples: int
    tokens: int
    trained_tokens: int
    longest: int
    length_deviation: float = 0
    shared_fraction: float = 0
    is_assumed: bool = False

    @classmethod
    def of(cls, data: DataReport) -> Self:
        return cls(examples=data.example_count, **{key: getattr(data, key) for key in _FROM_THE_REPORT})

    @classmethod
    def assumed(cls, length: int) -> Self:
        """The worst case: every example is of full length, and all trained."""
        tokens = _EXAMPLES_WITHOUT_DATA * length
        return cls(
            examples=_EXAMPLES_WITHOUT_DATA, tokens=tokens, trained_tokens=tokens, longest=length, is_assumed=True
        )

    @property
    def mean_length(self) -> float:
        return self.tokens / self.examples

    def cut_to(self, length: int) -> Self:
        tokens = min(self.tokens, self.examples * length)
        trained = self.trained_tokens * tokens // self.tokens
        return self.model_copy(
            update={"longest": min(self.longest, length), "tokens": tokens, "trained_tokens": trained}
        )

    def training_examples(self, spec: Spec) -> int:
        """Give or take a repeated prompt at the held-out split."""
        examples = spec.sampled(self.examples)
        return examples if spec.eval_data else max(1, examples - round(examples * spec.eval_fraction))

    def steps(self, spec: Spec) -> int:
        return spec.total_steps(self.training_examples(spec))

    def rows_a_device(self, spec: Spec) -> int:
        return -(-min(spec.batch_size, self.training_examples(spec)) // spec.world_size)

    def computed_a_step(self, spec: Spec) -> float:
        """The tokens that one device runs in a typical step. Its first example shares with nothing."""
        rows, measured = self.rows_a_device(spec), max(2, min(self.examples, SHARING_BATCH))
        of_an_example = min(0.99, self.shared_fraction * measured / (measured - 1))
        shared = of_an_example * (rows - 1) / rows if spec.forward == "packed" else 0
        return rows * self.mean_length * (1 - shared)

    def micro_batches(self, spec: Spec) -> int:
        """About how many a device runs in a step."""
        is_mostly_shared = spec.forward == "packed" and self.shared_fraction >= 0.5
        if self.mean_length * 2 > spec.micro_batch_tokens and not is_mostly_shared:
            return self.rows_a_device(spec)
        return min(self.rows_a_device(spec), math.ceil(self.computed_a_step(spec) / spec.micro_batch_tokens))

    def largest_micro_batches(self, spec: Spec) -> list[MicroBatchSize]:
        """Of those that open a step, and of those that follow, if any do."""
        rows, budget = self.rows_a_device(spec), spec.micro_batch_tokens
        if spec.forward != "packed":
            tokens = max(self.longest, min(budget, rows * self.longest))
            later = [MicroBatchSize(tokens, tokens, follows_another=True)] * (rows * self.longest > tokens)
            return [MicroBatchSize(tokens, tokens), *later]
        # The largest of n draws lies about sqrt(2 ln n) deviations above the mean.
        luck = math.sqrt(2 * math.log(self.steps(spec) * spec.world_size + 1) * rows) * self.length_deviation
        computed = self.computed_a_step(spec)
        most = min(rows * self.longest, max(computed + luck, computed + self.longest - self.mean_length))
        repeated = rows * self.mean_length - computed
        cost = most + repeated / SHARED_TOKENS_FOR_ONE
        if cost <= budget or rows == 1:
            return [MicroBatchSize(max(most, self.longest), max(most + repeated, self.longest))]
        share = budget / cost if self.length_deviation else (budget // (cost / rows)) / rows
        share *= self.longest < budget
        rest = min(share, 1 - share + 1 / rows)  # The first may close an example short of the budget.
        return [
            MicroBatchSize(max(self.longest, most * part), max(self.longest, (most + repeated) * part), follows)
            for part, follows in ((share, False), (rest, True))
        ]


_FROM_THE_REPORT = ("tokens", "trained_tokens", "longest", "length_deviation", "shared_fraction")
