"""The one training loop and its step. Strategies vary how it uses devices, and objectives vary its examples and loss.

`startup/` has all that comes before the first step.
"""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Self

import torch
from pydantic import JsonValue

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.example import Example
from finetune_engine.contract.sizes import MAX_BF16_ACCUMULATION_STEPS
from finetune_engine.contract.spec import Spec
from finetune_engine.contract.trust import code_in, remember
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.batcher import Batcher
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.train.checkpoints import CheckpointManager
from finetune_engine.train.context import EVALUATING, ExampleSums, ExampleValues, ModelType, RunContext
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.failures import decline_notice, diverged, ended_worse_warning
from finetune_engine.train.objectives.base import Objective
from finetune_engine.train.state import LossScaler, TrainState, learnt_from
from finetune_engine.train.telemetry import Reporter
from finetune_engine.train.utilisation import UtilisationMeter

_MAX_SKIPPED_IN_A_ROW = 5


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    example_losses: ExampleValues
    """The summed cross-entropy of this rank's examples, from before the update."""


@dataclass
class Trainer(RunContext[ModelType]):
    """Trains one run on one rank."""

    state: TrainState
    checkpoints: CheckpointManager
    meter: UtilisationMeter | None
    deadline: float
    """The Unix time by which a run with a time budget must end."""
    needs_dry_run: bool
    is_read_differently: bool
    """Whether the data now gives other examples than it did at the last checkpoint."""
    create_objective: InitVar[Callable[[RunContext[ModelType]], Objective[ModelType]]]
    objective: Objective[ModelType] = field(init=False)

    def __post_init__(self, create_objective: Callable[[RunContext[ModelType]], Objective[ModelType]]) -> None:
        self.objective = create_objective(self)

    def learnt_from(self) -> dict[str, JsonValue]:
        """Return what a resume must find unchanged."""
        return learnt_from(self.spec, self.data)

    def train(self) -> Literal["finished", "stopped"]:
        """Take steps until the end or a stop request, and save the result."""
        state = self.state
        if state.step == 0:
            self._evaluate_and_keep_best()
        while not self._is_finished() and not self.strategy.any_rank(self.folder.must_stop_after(state.step)):
            if not self.objective.prepare_step(state.step + 1):
                break
            result = self.retrying_out_of_memory(partial(self.train_step, state.step + 1))
            state.record_step(*(math.nan if value is None else value for value in (result.loss, result.grad_norm)))
            self.reporter.emit(result)
            self.reporter.report_memory_if_due(self.strategy)
            self.reporter.notices(filter(None, (kernel.fallback_notice for kernel in self.model.mode.kernels)))
            if state.skipped_in_a_row:
                self._report_skipped_step()
            else:
                self.guard.confirm_faults(state.step)
            if state.step == self.total_steps or _is_multiple(state.step, self.spec.eval_every_steps):
                self._evaluate_and_keep_best()
            self.checkpoints.poll()
            if self._is_checkpoint_due():
                self._save_checkpoint(in_background=True)

        if self._is_finished():
            self._save_final_result()
            self.guard.confirm_faults(math.inf)
            return "finished"
        self.save_unsaved_steps()
        if state.step > 0:
            self._save_result(step=state.step)
        return "stopped"

    def train_step(self, step: int) -> events.Step:
        """Take a step. Its examples and its learning rate follow from the spec, its number and the weights alone."""
        began = time.perf_counter()
        examples = self.objective.examples_for(step)
        rate = learning_rate(self.spec, step, self.total_steps)
        result = self.update_weights(examples, step, rate, self.state.scaler)
        overflows = not math.isfinite(result.loss)
        if overflows and upcast_overflowing_modules(self.model, self.spec, examples, self.strategy, self.reporter):
            result = self.update_weights(examples, step, rate, self.state.scaler)
        metrics = self.objective.record(step, result.example_losses)
        seconds = time.perf_counter() - began
        return events.Step(
            step=step,
            loss=result.loss,
            learning_rate=rate,
            grad_norm=result.grad_norm,
            tokens=sum(map(len, examples)),
            seconds=seconds,
            mfu=self.meter.share_of_peak(examples, seconds) if self.meter else None,
            metrics=metrics,
        )

    def update_weights(self, examples: list[Example], step: int, rate: float, scaler: LossScaler) -> StepResult:
        """Update the weights from one step's examples. A step whose gradients are not finite changes nothing."""
        initial_scale = scaler.scale
        while True:  # An fp16 step that overflows is done again with a lower loss scale.
            if self.spec.lora.dropout:  # Dropout is seeded by the step, so that a resumed run draws the same masks.
                torch.manual_seed(hash((self.spec.seed, step, self.strategy.rank)) % 2**32)
            mean_loss, example_sums = self.accumulate_gradients(examples, scaler.scale)
            readings = torch.cat([mean_loss[None], example_sums.on_device()])
            values, grad_norm = self.optimizer.step(rate, scaler.scale, readings)  # The step waits for the device here.
            loss = float(values[0])
            if math.isfinite(grad_norm):
                scaler.record_success()
                break
            if not (math.isfinite(loss) and scaler.back_off()):
                scaler.scale = initial_scale  # The scale was not at fault, and the next steps still need it.
                break
        return StepResult(loss, grad_norm, example_sums.to_host(values[1:]))

    def accumulate_gradients(self, examples: list[Example], loss_scale: float = 1) -> tuple[torch.Tensor, ExampleSums]:
        """Leave the gradients of the examples' mean loss, times the loss scale, on the parameters.

        Return that loss, and the cross-entropy of each of this rank's examples. The normaliser is the whole step's,
        so the gradients are those of one large batch, whatever the micro-batches and the ranks.
        """
        normaliser = self.objective.normaliser(examples)
        total_loss = torch.zeros((), device=self.strategy.device)
        example_losses = ExampleSums()
        batcher = self.batcher
        assignment = batcher.assign(examples)
        if len(assignment) > MAX_BF16_ACCUMULATION_STEPS:
            self._warn_of_long_bf16_accumulation()
        with self.model.fused_lora.casting_once():
            for count, indices in enumerate(assignment, 1):
                batch = batcher.collate(examples, indices)
                loss, logprobs = self.micro_batch_loss(batch)
                self.strategy.backward(loss / normaliser, loss_scale, is_last=count == len(assignment))
                total_loss += loss.detach()
                reply_logprobs = self.objective.reply_logprobs(logprobs.detach(), batch)
                example_losses.add(batcher.scored(indices), batch, -reply_logprobs)
        return self.strategy.all_reduce(total_loss) / normaliser, example_losses

    def micro_batch_loss(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a micro-batch's summed loss, and its labels' log-probabilities [trained tokens]."""
        logprobs = self.strategy.token_logprobs(self.model, batch, self.objective.token_weights(batch))
        loss = self.objective.loss(logprobs, batch)
        if (router_loss := self.model.take_router_loss()) is not None:
            loss = loss + router_loss * self.objective.share_of_normaliser(batch)
        return loss, logprobs

    def dry_run(self, batches: list[MicroBatch]) -> None:
        """Run micro-batches forward and backward, and change nothing."""
        with self.model.fused_lora.casting_once():
            for batch in batches:
                self.strategy.backward(self.micro_batch_loss(batch)[0] * 0, self.state.scaler.scale, is_last=False)
        self.strategy.discard_pending_gradients()
        self.optimizer.zero_grad()

    def alone(self) -> Self:
        """Return a trainer of this rank's own copy of the model, which exchanges nothing with the other ranks."""
        trainer = copy.copy(self)
        trainer.strategy = Strategy(self.strategy.device)
        return trainer

    def save_unsaved_steps(self) -> None:
        if self.checkpoints.saved_step < self.state.step:
            self._save_checkpoint(in_background=False)

    def _is_finished(self) -> bool:
        return self.state.step >= self.total_steps or self.state.should_stop_early(self.spec.early_stopping)

    def _report_skipped_step(self) -> None:
        """Give a notice, and fail the run if it has diverged: it skips many steps, or ends having skipped most."""
        state = self.state
        self.reporter.notice(f"Step {state.step} was skipped, because its gradients are not finite.")
        applied_steps = state.step - state.skipped_steps
        ends_mostly_skipped = state.step == self.total_steps and state.skipped_in_a_row > applied_steps
        if state.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW or ends_mostly_skipped:
            raise diverged(self.folder, self.spec, state.skipped_in_a_row)

    def _evaluate_and_keep_best(self) -> None:
        if not len(self.data.held_out):
            return
        state = self.state
        self.reporter.emit(events.Phase(name=EVALUATING))
        result = self.objective.evaluate(state)
        state.record_measurement(result, self.data.held_out.fingerprint())
        if state.step == 0 and self.spec.may_return_to_best:
            self.checkpoints.save_initial(state)
        elif state.step > 0 and state.best is result:
            self.checkpoints.save_best(state)
        elif notice := decline_notice(state):
            self.reporter.notice(notice)

    def _save_final_result(self) -> None:
        """Save the last step's weights, or go back to the best step's. Say so if the run ended worse than it began."""
        state = self.state
        self.objective.flush()
        step = self._go_back_to_best() if self._should_go_back() else state.step
        warning = ended_worse_warning(state, self.spec)
        self._save_result(step=step, is_final=True, is_worse=bool(warning) and step == state.step)
        self.checkpoints.remove_initial()
        if warning:
            self.reporter.notice(warning)
        self.reporter.emit(events.Outcome(step=step, warning=warning))

    def _should_go_back(self) -> bool:
        best, last = self.state.best, self.state.latest
        if not (self.spec.may_return_to_best and best and last and best.step != last.step):
            return False
        return bool(self.spec.early_stopping) or last.is_clearly_worse_than(best)

    def _go_back_to_best(self) -> int:
        """Load the best weights if they are intact, and return the step that the model now has the weights of."""
        ended = f"Training ended at step {self.state.step}."
        is_trained = self.state.best and self.state.best.step
        step = self.checkpoints.restore_weights(
            self.folder.best_checkpoint if is_trained else self.folder.initial_checkpoint
        )
        if step is None:
            self.reporter.notice(f"{ended} The best checkpoint is damaged or gone, so the result is that last step.")
            return self.state.step
        if step:
            self.reporter.notice(f"{ended} The result is step {step}, the best on held-out data.")
        else:
            self.reporter.notice(f"{ended} No step was better than step 0, so the result is the model as it started.")
        return step

    def _is_checkpoint_due(self) -> bool:
        minutes_since_saved = (time.monotonic() - self.checkpoints.saved_at) / 60
        is_overdue = minutes_since_saved >= self.spec.save_every_minutes and self.state.step < self.total_steps
        is_wanted = self.strategy.any_rank(self.folder.take_request("save") or is_overdue)
        return is_wanted or _is_multiple(self.state.step, self.spec.save_every_steps)

    def _save_checkpoint(self, in_background: bool) -> None:
        self.reporter.emit(events.Phase(name="Saving a checkpoint"))
        self.objective.flush()
        try:
            self.checkpoints.require_room(self.optimizer.checkpoint_bytes(), "A checkpoint")
        except FinetuneError:
            if self.checkpoints.make_room(self.checkpoints.weight_bytes):  # The weights alone are worth having.
                self._save_result(step=self.state.step)
                self.reporter.notice(f"No checkpoint fits the disk, but model/ holds step {self.state.step}.")
            raise
        self.checkpoints.save(self.state, in_background)

    def _save_result(self, **facts: int | bool) -> None:
        self.reporter.emit(events.Phase(name="Saving the model"))
        assert isinstance(self.model, CausalLM)
        self.checkpoints.save_result(self.model, self.renderer.tokenizer, self.stop_ids, **facts)
        if self.spec.trust_remote_code and self.strategy.rank == 0:
            remember([code_in(self.folder.model_dir).digest])  # The result has a copy of the code that has just run.

    def _warn_of_long_bf16_accumulation(self) -> None:
        if self.spec.has_bf16_weights and self.spec.gradient_sum == "bf16":
            self.reporter.notice(
                f"Some steps accumulate over {MAX_BF16_ACCUMULATION_STEPS} micro-batches in bf16, which errs by "
                "around 1%. If it fits, stop and resume with --set gradient_sum=fp32, which needs torch 2.10."
            )


def learning_rate(spec: Spec, step: int, total_steps: int) -> float:
    """Return a step's learning rate. Steps count from 1, and none is wasted on a rate of zero."""
    if step <= spec.warmup_steps:
        return spec.learning_rate * step / spec.warmup_steps
    progress = (step - 1 - spec.warmup_steps) / (total_steps - spec.warmup_steps)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}
    return spec.learning_rate * factors[spec.schedule]


def upcast_overflowing_modules(
    model: Model, spec: Spec, examples: list[Example], strategy: Strategy, reporter: Reporter
) -> bool:
    """Move what overflows fp16 on these examples to fp32. Every rank runs them all, and so finds the same modules."""
    batcher = Batcher.for_spec(spec, model.mode.path, strategy.device)
    has_new_parts = model.upcast_overflowing_modules(batch for batch, _ in batcher.micro_batches(examples))
    if has_new_parts and strategy.rank == 0:
        model.fp32_parts.write(reporter.folder.fp32_parts_file)
        reporter.notice(model.fp32_parts.describe())
    return has_new_parts


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
