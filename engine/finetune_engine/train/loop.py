"""The one training loop."""

import math
import time
from dataclasses import dataclass
from typing import Any, Literal

from finetune_engine import events
from finetune_engine.data.prepare import RunData
from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder
from finetune_engine.models.result import ResultNote
from finetune_engine.spec import LEARNING_KEYS, MAX_BF16_SUMS, Spec
from finetune_engine.train.checkpoints import Position, load_checkpoint, save_checkpoint
from finetune_engine.train.meters import memory_now
from finetune_engine.train.model import Trainee
from finetune_engine.train.optimizer import Updater
from finetune_engine.train.reporter import Reporter
from finetune_engine.train.stepper import Stepper

_MAX_BAD_STEPS_IN_A_ROW = 5
_MEMORY_EVERY_SECONDS = 2


@dataclass
class Loop:
    folder: RunFolder
    spec: Spec
    data: RunData
    trainee: Trainee
    stepper: Stepper
    updater: Updater
    reporter: Reporter

    def run(self) -> Literal["finished", "stopped"]:
        spec, strategy = self.spec, self.stepper.strategy
        total = spec.total_steps(len(self.data.train))
        step = saved_step = self._resume(total)
        saved_at, measured_at = time.monotonic(), -math.inf
        bad_steps = good_steps = 0
        if step == 0:
            self._evaluate(0)

        while step < total and not strategy.any(self.folder.stop_requested()):
            step += 1
            result = self.stepper.train(self.data.train, step, self.updater)
            self.reporter.emit(result)
            self._check_gradient_sums()
            if strategy.any(time.monotonic() - measured_at >= _MEMORY_EVERY_SECONDS):
                self.reporter.emit(events.Memory(devices=strategy.gather(memory_now(strategy.device))))
                measured_at = time.monotonic()

            if result.grad_norm is None or not math.isfinite(result.grad_norm):
                bad_steps += 1
                self.reporter.notice(f"Step {step} was skipped, because its gradients are not finite.")
                if bad_steps == _MAX_BAD_STEPS_IN_A_ROW or (step == total and bad_steps > good_steps):
                    raise self._diverged(bad_steps)
                continue
            bad_steps, good_steps = 0, good_steps + 1

            if step == total or _is_due(step, spec.eval_every_steps):
                self._evaluate(step)
            overdue = strategy.any(time.monotonic() - saved_at >= spec.save_every_minutes * 60)
            if _is_due(step, spec.save_every_steps) or (overdue and step < total):
                self._checkpoint(step)
                saved_step, saved_at = step, time.monotonic()

        if saved_step < step < total:
            self._checkpoint(step)
        if step > 0:
            self._save_model(step)
        return "finished" if step >= total else "stopped"

    def _resume(self, total: int) -> int:
        """Announce the start, and return the number of steps that are already done."""
        position = load_checkpoint(self.folder, self._learnt_from(), self.updater)
        if position:
            self.stepper.scaler = position.scaler
        start = events.Start(
            step=position.step if position else 0,
            total_steps=total,
            train_examples=len(self.data.train),
            eval_examples=len(self.data.held_out),
            trainable_parameters=sum(parameter.numel() for parameter in self.updater.parameters.values()),
        )
        self.reporter.emit(start)
        return start.step

    def _learnt_from(self) -> dict[str, Any]:
        settings = self.spec.by_key()
        return {"the data": self.data.fingerprint} | {key: settings[key] for key in LEARNING_KEYS}

    def _check_gradient_sums(self) -> None:
        """The planner can only estimate how many micro-batches a step has."""
        in_bf16 = self.spec.has_bf16_weights and self.spec.gradient_sum == "bf16"
        if in_bf16 and self.stepper.most_micro_batches > MAX_BF16_SUMS:
            self.reporter.notice(
                f"Some steps sum over {MAX_BF16_SUMS} micro-batches' gradients in bf16, which errs by around 1%. "
                "If it fits, stop and resume with --set gradient_sum=fp32."
            )

    def _evaluate(self, step: int) -> None:
        if len(self.data.held_out):
            self.reporter.emit(events.Phase(name="Evaluating"))
            self.reporter.emit(events.Eval(step=step, loss=self.stepper.evaluate(self.data.held_out)))

    def _checkpoint(self, step: int) -> None:
        self.reporter.emit(events.Phase(name="Saving a checkpoint"))
        position = Position(step=step, scaler=self.stepper.scaler, learnt_from=self._learnt_from())
        path = save_checkpoint(self.folder, position, self.updater, self.stepper.strategy)
        self.reporter.emit(events.Checkpoint(step=step, path=str(path.relative_to(self.folder.path))))

    def _save_model(self, step: int) -> None:
        self.reporter.emit(events.Phase(name="Saving the model"))
        strategy = self.stepper.strategy
        state = strategy.whole_weights(self.trainee)
        with strategy.written_together(self.folder.model_dir) as staged:
            if strategy.rank == 0:
                self.trainee.save(staged, state)
                ResultNote(step=step, data_format=self.data.train.store.summary.format).write(staged)

    def _diverged(self, bad_steps: int) -> FinetuneError:
        cause = f"The gradients of {bad_steps} steps in a row were not finite. Earlier checkpoints are kept."
        if self.spec.precision == "fp16":
            next_step = "Some models overflow fp16. Start a new run with precision=bf16 or precision=fp32."
        else:
            next_step = "Start a new run with a lower learning_rate."
        return FinetuneError("Training diverged", cause, next_step)


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
