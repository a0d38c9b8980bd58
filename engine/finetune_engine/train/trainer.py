"""The one training loop. Strategies vary how it uses devices, and objectives vary its loss."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import ResultNote, RunFolder
from finetune_engine.contract.sizes import MAX_BF16_ACCUMULATION_STEPS
from finetune_engine.contract.spec import Spec
from finetune_engine.data.eval_cases import save_held_out
from finetune_engine.data.examples import Examples
from finetune_engine.data.loading import load_data
from finetune_engine.hardware.device import allow_tf32, release_cached_memory, synchronize
from finetune_engine.model.batch import MicroBatch, TokenizedExample
from finetune_engine.model.load import load_model, set_activation_checkpointing
from finetune_engine.model.packing import Batcher
from finetune_engine.model.probe import PROBE_TOKENS, Probe
from finetune_engine.train import dry_run
from finetune_engine.train.checkpoints import CheckpointManager
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.failures import diverged, is_out_of_memory, next_oom_fallback
from finetune_engine.train.kernel_choice import choose_kernels
from finetune_engine.train.objectives.base import Objective
from finetune_engine.train.objectives.sft import Sft
from finetune_engine.train.samples import SampleWriter
from finetune_engine.train.schedule import learning_rate, step_indices
from finetune_engine.train.state import LossScaler, TrainState, check_unchanged, learnt_from
from finetune_engine.train.telemetry import Reporter
from finetune_engine.train.utilisation import UtilisationMeter

Result = TypeVar("Result")

_MAX_SKIPPED_IN_A_ROW = 5
_OVERFITTING_RISE = 0.05
_MIN_OVERFITTING_RISE = 0.02


class Trainer:
    """Trains one run on one rank. `run` is the loop, and `train_step` takes a step from examples to new weights."""

    def __init__(
        self, folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter, objective: Objective | None = None
    ) -> None:
        """Load the data and the model, choose the forward mode, and create the optimizer."""
        self.folder = folder
        self.spec = spec
        self.strategy = strategy
        self.reporter = reporter
        self.objective = objective or Sft()

        self.renderer, self.data = load_data(spec, reporter.progress)
        reporter.notices(self.data.notices)
        self.total_steps = spec.total_steps(len(self.data.train))
        self.state = TrainState(
            scaler=LossScaler.for_precision(spec.precision), learnt_from=learnt_from(spec, self.data)
        )
        check_unchanged(folder, self.state.learnt_from)

        if strategy.rank == 0:
            save_held_out(folder, self.data, self.renderer)

        summary = self.data.train.store.summary
        untrained_eos_ids = self.renderer.untrained_eos_ids(summary.end_ids)
        self.stop_ids = self.renderer.stop_ids + untrained_eos_ids
        allow_tf32(spec.precision == "tf32")
        self.model = load_model(spec, strategy.placement(spec), reporter.progress, untrained_eos_ids=untrained_eos_ids)
        set_activation_checkpointing(self.model, spec)
        if len(set(strategy.all_gather(self.data.fingerprint))) > 1:
            cause = f"{', '.join(spec.source_paths)} does not give the same examples on every machine."
            raise FinetuneError("The machines have different data", cause, "Put the data on the shared storage.")
        strategy.distribute(self.model, spec, reporter.notice)
        self._choose_forward_mode()
        self.optimizer = strategy.create_optimizer(self.model, spec, reporter.notice)

        note = ResultNote(
            step=0,
            data_format=summary.format,
            has_chat_template=self.renderer.has_own_template,
            end_ids=summary.end_ids,
            base_fingerprint=str(self.state.learnt_from["the base model"]),
            data_fingerprint=self.data.fingerprint,
        )
        self.checkpoints = CheckpointManager(
            folder, strategy, self.optimizer, note, spec.keep_checkpoints, reporter.notice
        )
        self.needs_dry_run = strategy.any_rank(dry_run.is_worthwhile(folder, spec, strategy.device))
        self.meter = UtilisationMeter.create(folder, spec, strategy)
        self._samples = SampleWriter(self.renderer, self.data.held_out, self.stop_ids, strategy, reporter)

    def run(self) -> Literal["finished", "stopped"]:
        """Train from the last checkpoint, if there is one, until the end or a stop request. Save the result."""
        self._start()
        with self.checkpoints.finishing_writes():
            return self._train_and_save()

    def _train_and_save(self) -> Literal["finished", "stopped"]:
        state = self.state
        if state.step == 0:
            self._evaluate_and_keep_best()
        while not self._is_finished() and not self.strategy.any_rank(self.folder.must_stop_after(state.step)):
            result = self._retrying_out_of_memory(partial(self.train_step, state.step + 1))
            state.record_step(math.nan if result.grad_norm is None else result.grad_norm)
            self.reporter.emit(result)
            self.reporter.report_memory_if_due(self.strategy)
            self.reporter.notices(filter(None, (kernel.fallback_notice for kernel in self.model.mode.kernels)))
            if state.skipped_in_a_row:
                self._report_skipped_step()
            if state.step == self.total_steps or _is_multiple(state.step, self.spec.eval_every_steps):
                self._evaluate_and_keep_best()
            self.checkpoints.poll()
            if self._is_checkpoint_due():
                self._save_checkpoint(in_background=True)

        is_finished = self._is_finished()
        if not is_finished and self.checkpoints.saved_step < state.step:
            self._save_checkpoint(in_background=False)
        if is_finished and self.spec.early_stopping and state.held_out_losses:
            self._go_back_to_best()
        if state.step > 0:
            self._save_result(is_final=is_finished)
        return "finished" if is_finished else "stopped"

    def train_step(self, step: int) -> events.Step:
        """Update the weights from one step's examples. A step whose gradients are not finite changes nothing."""
        began = time.perf_counter()
        indices = step_indices(len(self.data.train), self.spec.batch_size, self.spec.seed, step)
        examples = self.data.train.tokenized(indices)
        rate = learning_rate(self.spec, step, self.total_steps)
        scaler = self.state.scaler
        initial_scale = scaler.scale
        while True:  # An fp16 step that overflows is done again with a lower loss scale.
            if self.spec.lora.dropout:  # Dropout is seeded by the step, so that a resumed run draws the same masks.
                torch.manual_seed(hash((self.spec.seed, step, self.strategy.rank)) % 2**32)
            mean_loss = self.accumulate_gradients(examples)
            loss, grad_norm = self.optimizer.step(rate, scaler.scale, mean_loss)
            if math.isfinite(grad_norm):
                scaler.record_success()
                break
            if not (math.isfinite(loss) and scaler.back_off()):
                scaler.scale = initial_scale  # The scale was not at fault, and the next steps still need it.
                break
        seconds = time.perf_counter() - began
        return events.Step(
            step=step,
            loss=loss,
            learning_rate=rate,
            grad_norm=grad_norm,
            tokens=sum(len(ids) for ids, _ in examples),
            seconds=seconds,
            mfu=self.meter.share_of_peak(examples, seconds) if self.meter else None,
        )

    def accumulate_gradients(self, examples: Sequence[TokenizedExample]) -> torch.Tensor:
        """Leave the gradients of the examples' mean loss, times the loss scale, on the parameters. Return that loss."""
        normaliser = self.objective.normaliser(examples)
        total_loss = torch.zeros((), device=self.strategy.device)
        with self.model.fused_lora.casting_once():
            for count, (batch, is_last) in enumerate(self.batcher.micro_batches(examples), 1):
                loss = self.micro_batch_loss(batch)
                self.strategy.backward(loss / normaliser, self.state.scaler.scale, is_last)
                total_loss += loss.detach()
                if count > MAX_BF16_ACCUMULATION_STEPS:
                    self._warn_of_long_bf16_accumulation()
        return self.strategy.all_reduce(total_loss) / normaliser

    def micro_batch_loss(self, batch: MicroBatch) -> torch.Tensor:
        """Return a micro-batch's summed loss."""
        logprobs = self.strategy.token_logprobs(self.model, batch, self.objective.token_weights(batch))
        loss = self.objective.loss(logprobs, batch)
        if (router_loss := self.model.take_router_loss()) is not None:
            loss = loss + router_loss * (batch.labels >= 0).sum()  # The router's loss is a mean, and ours is a sum.
        return loss

    @property
    def batcher(self) -> Batcher:
        """This rank's batcher, for the current spec, which an out-of-memory fallback may have changed."""
        batcher = Batcher.for_spec(self.spec, self.model.mode.path, self.strategy.device)
        group_size = self.objective.group_size
        return replace(batcher, rank=self.strategy.rank, world_size=self.strategy.world_size, group_size=group_size)

    @torch.no_grad()
    def evaluate(self) -> events.Eval:
        """Return the mean loss on the held-out examples, also by source, and the accuracy if the task has one."""
        held_out = self.data.held_out
        has_accuracy = self.data.task in ("classification", "extraction")
        names = self.data.held_out_source.spec.source_names
        sources = held_out.of_sequences("source")
        sums = {
            names[source]: self._held_out_sums(held_out.select(sources == source), has_accuracy)
            for source in np.unique(sources)
        }
        total_loss, normaliser, wrong_examples = map(sum, zip(*sums.values(), strict=True))
        return events.Eval(
            step=self.state.step,
            loss=total_loss / normaliser,
            accuracy=1 - wrong_examples / len(held_out) if has_accuracy else None,
            source_losses={name: loss / count for name, (loss, count, _) in sums.items()} if len(names) > 1 else {},
        )

    def _held_out_sums(self, held_out: Examples, has_accuracy: bool) -> tuple[float, float, float]:
        """Return the examples' summed loss, its normaliser, and the number of them that the model gets wrong."""
        by_length = np.argsort(held_out.lengths, kind="stable")
        total_loss = torch.zeros((), device=self.strategy.device)
        wrong_examples = torch.zeros((), device=self.strategy.device)
        normaliser = 0
        self.model.eval()
        # No more examples are batched together than a step has, so that a run which can train can also evaluate.
        for start in range(0, len(held_out), self.spec.batch_size):
            examples = held_out.tokenized(by_length[start : start + self.spec.batch_size])
            normaliser += self.objective.normaliser(examples)
            for batch, _ in self.batcher.micro_batches(examples):
                if has_accuracy:
                    logprobs, argmax_ids = self.model.token_predictions(batch)
                    total_loss += self.objective.loss(logprobs, batch)
                    wrong_examples += batch.count_wrong_examples(argmax_ids)
                else:
                    total_loss += self.micro_batch_loss(batch)
        self.model.train()
        return self.strategy.all_reduce(total_loss).item(), normaliser, self.strategy.all_reduce(wrong_examples).item()

    def memory_dry_run(self) -> float:
        """Reach the run's peak memory now, without changing a weight. Return the seconds of a typical step's passes."""
        self.optimizer.allocate_state()
        *largest, typical = dry_run.trial_steps(self.data.train, self.spec, self.batcher)
        for batches in largest:
            self._run_without_learning(batches)
        synchronize(self.strategy.device)
        began = time.perf_counter()
        self._run_without_learning(typical)
        synchronize(self.strategy.device)
        return time.perf_counter() - began

    def _run_without_learning(self, batches: list[MicroBatch]) -> None:
        with self.model.fused_lora.casting_once():
            for batch in batches:
                self.strategy.backward(self.micro_batch_loss(batch) * 0, self.state.scaler.scale, is_last=False)
        self.strategy.discard_pending_gradients()
        self.optimizer.zero_grad()

    def _choose_forward_mode(self) -> None:
        """Switch on the optimisations that prove right on this device, and of the kernels those that are faster too."""
        probe = Probe(
            self.model, self.spec, self._probe_tokens(), self.strategy.all_gather, self.strategy.failing_together
        )
        self.reporter.notices(probe.choose_for_training())
        self.reporter.notices(choose_kernels(probe, self.folder, self.data.train, self.strategy))
        self.reporter.emit(events.Kernels(names=self.model.mode.describe()))

    def _probe_tokens(self) -> np.typing.NDArray[np.int64]:
        """Return the ends of the first few examples, which differ more than their beginnings do."""
        examples = self.data.train.tokenized(range(min(4, len(self.data.train))))
        return np.concatenate([ids[-PROBE_TOKENS // 2 :] for ids, _ in examples])

    def _start(self) -> None:
        self.state = self.checkpoints.restore() or self.state
        if self.needs_dry_run:
            self.reporter.emit(events.Phase(name="Trying the largest micro-batch"))
            self.reporter.report_dry_run(self.strategy, self._retrying_out_of_memory(self.memory_dry_run))
        start = events.Start(
            step=self.state.step,
            total_steps=self.total_steps,
            train_examples=len(self.data.train),
            eval_examples=len(self.data.held_out),
            trainable_parameters=sum(parameter.numel() for parameter in self.optimizer.parameters.values()),
        )
        self.reporter.emit(start)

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

    def _warn_of_long_bf16_accumulation(self) -> None:
        if self.spec.has_bf16_weights and self.spec.gradient_sum == "bf16":
            self.reporter.notice(
                f"Some steps accumulate over {MAX_BF16_ACCUMULATION_STEPS} micro-batches in bf16, which errs by "
                "around 1%. If it fits, stop and resume with --set gradient_sum=fp32, which needs torch 2.10."
            )

    def _evaluate_and_keep_best(self) -> None:
        if not len(self.data.held_out):
            return
        state = self.state
        self.reporter.emit(events.Phase(name="Evaluating"))
        result = self._retrying_out_of_memory(self.evaluate)
        self.reporter.emit(result)
        self._samples.write(self.model, self.spec, state.step)
        if (loss := result.loss) is None or not math.isfinite(loss):
            return
        state.held_out_losses[state.step] = loss
        if (best_step := state.best_step) == 0:
            return
        best_loss = state.held_out_losses[best_step]
        if best_step == state.step:
            self.checkpoints.save_best(state)
        elif loss - best_loss > max(_MIN_OVERFITTING_RISE, best_loss * _OVERFITTING_RISE):
            self.reporter.notice(
                f"Held-out loss has risen since step {best_step}, so the model is overfitting. That step's weights are "
                "kept as the checkpoint 'best'. Next time, use fewer epochs or early_stopping."
            )

    def _go_back_to_best(self) -> None:
        ended = f"Training ended at step {self.state.step}."
        if best_step := self.checkpoints.restore_best():
            self.reporter.notice(f"{ended} The result is step {best_step}, the best on held-out data.")
            self.state.step = best_step
        else:
            self.reporter.notice(f"{ended} The best checkpoint is damaged or gone, so the result is that last step.")

    def _is_checkpoint_due(self) -> bool:
        minutes_since_saved = (time.monotonic() - self.checkpoints.saved_at) / 60
        is_overdue = minutes_since_saved >= self.spec.save_every_minutes and self.state.step < self.total_steps
        is_wanted = self.strategy.any_rank(self.folder.take_request("save") or is_overdue)
        return is_wanted or _is_multiple(self.state.step, self.spec.save_every_steps)

    def _save_checkpoint(self, in_background: bool) -> None:
        self.reporter.emit(events.Phase(name="Saving a checkpoint"))
        try:
            self.checkpoints.require_room(self.optimizer.checkpoint_bytes(), "A checkpoint")
        except FinetuneError:
            if self.checkpoints.make_room(self.checkpoints.weight_bytes):  # The weights alone are worth having.
                self._save_result(is_final=False)
                self.reporter.notice(f"No checkpoint fits the disk, but model/ holds step {self.state.step}.")
            raise
        self.checkpoints.save(self.state, partial(self._report_checkpoint, self.state.step), in_background)

    def _report_checkpoint(self, step: int, path: Path) -> None:
        self.reporter.emit(events.Checkpoint(step=step, path=str(path.relative_to(self.folder.path))))

    def _save_result(self, is_final: bool) -> None:
        self.reporter.emit(events.Phase(name="Saving the model"))
        self.checkpoints.save_result(self.model, self.renderer.tokenizer, self.stop_ids, self.state.step, is_final)

    def _retrying_out_of_memory(self, work: Callable[[], Result]) -> Result:
        """Return what `work` returns. If it runs out of memory, do it again with settings that need less."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                longest = int(self.data.train.lengths.max())
                fallback = next_oom_fallback(self.spec, longest, self.model.model.supports_gradient_checkpointing)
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


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
