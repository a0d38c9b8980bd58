"""One optimizer step, and one evaluation."""

import heapq
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.events import Step
from finetune_engine.contract.spec import Spec
from finetune_engine.data.examples import Examples
from finetune_engine.hardware.device import capabilities, synchronize
from finetune_engine.model.batch import FILLER, MicroBatch
from finetune_engine.model.causal_lm import SummedLoss
from finetune_engine.model.packing import FixedShapes, Numbers, share_out, share_out_packed, step_indices
from finetune_engine.model.probe import PROBE_TOKENS, first_fault, own_fault
from finetune_engine.train.distributed.base import Strategy, Value
from finetune_engine.train.optimizer import Updater
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.schedule import learning_rate

_STEPS_SEARCHED = 16


@dataclass
class Stepper:
    spec: Spec
    strategy: Strategy
    module: torch.nn.Module
    scaler: LossScaler
    is_packed: bool = False
    most_micro_batches: int = 0

    @torch.no_grad()
    def choose_path(self, loss: SummedLoss, examples: Examples) -> str | None:
        """Take the fastest forward path that every rank finds sound. Returns a notice if that is a fallback."""
        path, notice = "plain" if self.strategy.has_fixed_shapes else self.spec.forward, None
        if path != "plain":
            tokens = np.concatenate([examples.tokens(n)[0][-PROBE_TOKENS // 2 :] for n in range(min(4, len(examples)))])
            if fault := self._on_any_rank(lambda: first_fault(loss, self.spec, tokens)):
                notice = (
                    f"This model cannot take forward={path}: {fault[1]}. It runs as forward={fault[0]}, more slowly."
                )
                path = fault[0]
            # Packed attention is causal, so a model that agrees with it needs no asking.
            if path != "packed" and (words := self._on_any_rank(lambda: own_fault(loss, self.spec, tokens))):
                raise FinetuneError(*words)
        loss.take(path)
        loss.remakes = self.spec.uses_selective_recomputation(on_cpu=capabilities(self.strategy.device).is_cpu)
        self.is_packed = path == "packed"
        return notice

    def _on_any_rank(self, check: Callable[[], Value]) -> Value | None:
        """The first finding of a check that runs the model."""
        found: list[Value] = []
        self.module.eval()
        self.module(lambda: found.append(check()))
        self.module.train()
        return next(filter(None, self.strategy.gather(found[0])), None)

    def train(self, examples: Examples, step: int, updater: Updater) -> Step:
        """The loss is the sum over the step's trained tokens, divided by their count, however they are batched."""
        began = time.perf_counter()
        numbers = step_indices(len(examples), self.spec.batch_size, self.spec.seed, step)
        rate = learning_rate(self.spec, step, self.spec.total_steps(len(examples)))
        first_scale = self.scaler.scale
        while True:
            if self.spec.lora.dropout:  # Seeded by the step, so that a resumed run draws the same masks.
                torch.manual_seed(hash((self.spec.seed, step, self.strategy.rank)) % 2**32)
            summed = self.accumulate(examples, numbers)
            grad_norm = updater.step(rate, self.scaler.scale)
            loss = summed.item()
            if math.isfinite(grad_norm):
                self.scaler.record_success()
                break
            if not (math.isfinite(loss) and self.scaler.back_off()):
                self.scaler.scale = first_scale  # It was not the scale's fault, and the next steps still need it.
                break
        tokens = int(examples.index["length"][numbers].sum())
        seconds = time.perf_counter() - began
        return Step(step=step, loss=loss, learning_rate=rate, grad_norm=grad_norm, tokens=tokens, seconds=seconds)

    def rehearse(self, examples: Examples, updater: Updater) -> float:
        """Reach the run's peak of memory now, and return the seconds that a typical step's passes take."""
        updater.claim_state()
        size, lengths = self.spec.batch_size, examples.index["length"]
        steps = range(1, min(self.spec.total_steps(len(examples)), -(-len(examples) // size)) + 1)
        drawn = [step_indices(len(examples), size, self.spec.seed, step) for step in steps]
        fullest = heapq.nlargest(_STEPS_SEARCHED, drawn, key=lambda numbers: lengths[numbers].sum())
        with_longest = np.append(lengths.argmax(), np.setdiff1d(fullest[0], lengths.argmax())[: size - 1])
        for searched in (fullest, [with_longest]):
            batches = [[batch for batch, _ in self._micro_batches(examples, numbers)] for numbers in searched]
            firsts, later = [own[0] for own in batches], [batch for own in batches for batch in own[1:]]
            for group in filter(None, (firsts, later)):  # The ranks agree on whether there are later ones.
                largest = max(group, key=lambda batch: (batch.input_ids.numel(), len(batch.targets)))
                self.strategy.backward(self.module(largest) * 0, self.scaler.scale, is_last=False)
            self.strategy.end_rehearsal()
            updater.discard_gradients()
        typical = sorted(drawn, key=lambda numbers: lengths[numbers].sum())[len(drawn) // 2]
        synchronize(self.strategy.device)
        began = time.perf_counter()
        for batch, _ in self._micro_batches(examples, typical):
            self.strategy.backward(self.module(batch) * 0, self.scaler.scale, is_last=False)
        synchronize(self.strategy.device)
        self.strategy.end_rehearsal()
        updater.discard_gradients()
        return time.perf_counter() - began

    def accumulate(self, examples: Examples, numbers: Numbers) -> torch.Tensor:
        """Leave the scaled gradients of these examples' loss on the parameters, and return that loss."""
        trained_tokens = int(examples.index["trained"][numbers].sum())
        total = torch.zeros((), device=self.strategy.device)
        for batch, is_last in self._micro_batches(examples, numbers):
            summed = self.module(batch)
            self.strategy.backward(summed / trained_tokens, self.scaler.scale, is_last)
            total += summed.detach()
        return self.strategy.sum(total) / trained_tokens

    @torch.no_grad()
    def evaluate(self, examples: Examples) -> float:
        self.module.eval()
        total = torch.zeros((), device=self.strategy.device)
        # No more at once than a step holds, so that a run which can train can also evaluate.
        by_length = np.argsort(examples.index["length"], kind="stable")
        for start in range(0, len(examples), self.spec.batch_size):
            for batch, _ in self._micro_batches(examples, by_length[start : start + self.spec.batch_size]):
                total += self.module(batch)
        self.module.train()
        return self.strategy.sum(total).item() / int(examples.index["trained"].sum())

    def _micro_batches(self, examples: Examples, numbers: Numbers) -> Iterator[tuple[MicroBatch, bool]]:
        rows, strategy, budget = (
            [examples.tokens(number) for number in numbers],
            self.strategy,
            self.spec.micro_batch_tokens,
        )
        shapes = FixedShapes.of(self.spec) if strategy.has_fixed_shapes else None
        if self.is_packed:
            shares = share_out_packed([ids for ids, _ in rows], strategy.world_size, budget)
        else:
            lengths = [shapes.length_for(len(ids)) if shapes else len(ids) for ids, _ in rows]
            shares = share_out(lengths, strategy.world_size, budget)
        share = shares[strategy.rank]
        self.most_micro_batches = max(self.most_micro_batches, len(share))
        for count, positions in enumerate(share, 1):
            own = [rows[at] for at in positions] or [FILLER]
            if self.is_packed:
                batch = MicroBatch.packed(own, strategy.device)
            else:
                batch = MicroBatch.padded(
                    own, strategy.device, shapes.shape_for(max(len(i) for i, _ in own)) if shapes else None
                )
            yield batch, count == len(share)
