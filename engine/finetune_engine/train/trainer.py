"""The one training loop."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import MAX_BF16_SUMS
from finetune_engine.contract.spec import Spec
from finetune_engine.data.prepare import RunData
from finetune_engine.hardware.device import peak_memory_bytes, read_memory, release_cached_memory
from finetune_engine.hardware.host import ram
from finetune_engine.model.card import write_card
from finetune_engine.train.checkpoints import Checkpoints, Position
from finetune_engine.train.evaluator import Evaluator
from finetune_engine.train.model import Trainee, checkpoint_layers
from finetune_engine.train.optimizer import Updater
from finetune_engine.train.out_of_memory import is_out_of_memory, next_retreat
from finetune_engine.train.stepper import Stepper
from finetune_engine.train.telemetry import Reporter
from finetune_engine.util.locations import free_bytes

Result = TypeVar("Result")

_MAX_BAD_STEPS_IN_A_ROW = 5
_MEMORY_EVERY_SECONDS = 2


@dataclass
class Loop:
    folder: RunFolder
    data: RunData
    trainee: Trainee
    stepper: Stepper
    updater: Updater
    checkpoints: Checkpoints
    reporter: Reporter
    position: Position
    rehearses: bool
    """Whether the largest micro-batch is tried before the first step."""

    @property
    def spec(self) -> Spec:
        return self.stepper.spec

    def run(self) -> Literal["finished", "stopped"]:
        strategy, total = self.stepper.strategy, self.spec.total_steps(len(self.data.train))
        evaluator = Evaluator(self.data.held_out, self.trainee, self.stepper, self.checkpoints, self.reporter)
        at = self._begin(total)
        saved_step, saved_at, measured_at = at.step, time.monotonic(), -math.inf
        bad_steps = good_steps = 0
        if at.step == 0:
            self._within_memory(partial(evaluator.evaluate, at))

        while (
            at.step < total and not evaluator.has_lost_patience(at) and not strategy.any(self.folder.stop_requested())
        ):
            at.step += 1
            result = self._within_memory(partial(self.stepper.train, self.data.train, at.step, self.updater))
            self.reporter.emit(result)
            self._check_gradient_sums()
            if strategy.any(time.monotonic() - measured_at >= _MEMORY_EVERY_SECONDS):
                self._report_memory()
                measured_at = time.monotonic()

            if result.grad_norm is None or not math.isfinite(result.grad_norm):
                bad_steps += 1
                self.reporter.notice(f"Step {at.step} was skipped, because its gradients are not finite.")
                if bad_steps == _MAX_BAD_STEPS_IN_A_ROW or (at.step == total and bad_steps > good_steps):
                    raise self._diverged(bad_steps)
                continue
            bad_steps, good_steps = 0, good_steps + 1

            if at.step == total or _is_due(at.step, self.spec.eval_every_steps):
                self._within_memory(partial(evaluator.evaluate, at))
            overdue = time.monotonic() - saved_at >= self.spec.save_every_minutes * 60 and at.step < total
            if strategy.any(self.folder.take_request("save") or overdue) or _is_due(
                at.step, self.spec.save_every_steps
            ):
                self._checkpoint()
                saved_step, saved_at = at.step, time.monotonic()

        is_finished = at.step >= total or evaluator.has_lost_patience(at)
        if not is_finished and saved_step < at.step:
            self._checkpoint()
        if is_finished and self.spec.early_stopping and at.held_out_losses:
            self._take_best()
        if at.step > 0:
            self._save_model(is_finished)
        return "finished" if is_finished else "stopped"

    def _begin(self, total: int) -> Position:
        self.position = self.checkpoints.restore(self.reporter.notice) or self.position
        self.stepper.scaler = self.position.scaler
        if self.rehearses:
            self.reporter.emit(events.Phase(name="Trying the largest micro-batch"))
            self._report_dry_run(self._within_memory(partial(self.stepper.rehearse, self.data.train, self.updater)))
        start = events.Start(
            step=self.position.step,
            total_steps=total,
            train_examples=len(self.data.train),
            eval_examples=len(self.data.held_out),
            trainable_parameters=sum(parameter.numel() for parameter in self.updater.parameters.values()),
        )
        self.reporter.emit(start)
        return self.position

    def _report_dry_run(self, step_seconds: float) -> None:
        strategy = self.stepper.strategy
        measured = events.Forecast(
            peak_bytes=max(strategy.gather(peak_memory_bytes(strategy.device))),
            capacity_bytes=min(strategy.gather(read_memory(strategy.device).capacity_bytes)),
            step_seconds=max(strategy.gather(step_seconds)),
            is_measured=True,
        )
        self.reporter.emit(measured)

    def _report_memory(self) -> None:
        strategy = self.stepper.strategy
        total, free = ram()
        disk = free_bytes(self.folder.path)
        host = events.HostUse(ram_used_bytes=total - free, ram_total_bytes=total, disk_free_bytes=disk)
        self.reporter.emit(events.Memory(devices=strategy.gather(read_memory(strategy.device)), host=host))

    def _take_best(self) -> None:
        ended = f"Training ended at step {self.position.step}."
        if best := self.checkpoints.take_best():
            self.reporter.notice(f"{ended} The result is step {best}, the best on held-out data.")
            self.position.step = best
        else:
            self.reporter.notice(f"{ended} The best checkpoint is damaged or gone, so the result is that last step.")

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """Out of memory, `work` is thrown away and done again with smaller settings."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                longest = int(self.data.train.index["length"].max())
                retreat = next_retreat(self.spec, longest, self.trainee.loss.model.supports_gradient_checkpointing)
                if not is_out_of_memory(error) or retreat is None:
                    raise
                if self.spec.is_distributed:  # The others are waiting in a collective, so the supervisor starts anew.
                    self.folder.request_oom_fallback(retreat)
                    raise
            # Outside the handler, whose traceback holds the activations.
            self.updater.discard_gradients()
            release_cached_memory()
            self.stepper.spec = self.folder.apply_oom_fallback(retreat)
            self.stepper.module.train()
            checkpoint_layers(self.trainee.loss.model, self.spec)
            self.reporter.notice(f"{retreat.notice} The gradients are the same.")

    def _check_gradient_sums(self) -> None:
        """The planner can only estimate how many micro-batches a step has."""
        in_bf16 = self.spec.has_bf16_weights and self.spec.gradient_sum == "bf16"
        if in_bf16 and self.stepper.most_micro_batches > MAX_BF16_SUMS:
            self.reporter.notice(
                f"Some steps sum over {MAX_BF16_SUMS} micro-batches' gradients in bf16, which errs by around 1%. "
                "If it fits, stop and resume with --set gradient_sum=fp32."
            )

    def _checkpoint(self) -> None:
        self.reporter.emit(events.Phase(name="Saving a checkpoint"))
        try:
            self.checkpoints.require_room(self.updater.saved_bytes(), "A checkpoint")
        except FinetuneError:
            with contextlib.suppress(FinetuneError):  # The weights alone may still fit, and are worth having.
                self._save_model(is_final=False)
                self.reporter.notice(f"No checkpoint fits the disk, but model/ holds step {self.position.step}.")
            raise
        path = self.checkpoints.save(self.position)
        self.reporter.emit(events.Checkpoint(step=self.position.step, path=str(path.relative_to(self.folder.path))))

    def _save_model(self, is_final: bool) -> None:
        self.reporter.emit(events.Phase(name="Saving the model"))
        strategy = self.stepper.strategy
        self.checkpoints.require_room(self.checkpoints.weight_bytes, "The result")
        state = strategy.whole_weights(self.trainee)
        with strategy.written_together(self.folder.model_dir) as staged:
            if strategy.rank == 0:
                self.trainee.save(staged, state)
                self.checkpoints.note.model_copy(update={"step": self.position.step, "is_final": is_final}).write(
                    staged
                )
                write_card(self.folder, staged, "result")

    def _diverged(self, bad_steps: int) -> FinetuneError:
        cause = f"The gradients of {bad_steps} steps in a row were not finite. Earlier checkpoints are kept."
        if self.spec.precision == "fp16":
            next_step = "Some models overflow fp16. Start a new run with precision=bf16 or precision=fp32."
        else:
            next_step = "Start a new run with a lower learning_rate."
        return FinetuneError("Training diverged", cause, next_step)


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
