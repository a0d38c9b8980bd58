"""Evaluation while training: held-out loss, sample replies, the best checkpoint, and when to give up."""

import math
import time
from dataclasses import dataclass, field

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.data.examples import Examples
from finetune_engine.train.checkpoints import Checkpoints, Position
from finetune_engine.train.model import Trainee
from finetune_engine.train.samples import sample_replies
from finetune_engine.train.stepper import Stepper
from finetune_engine.train.telemetry import Reporter

_SAMPLING_SHARE = 0.03
_LEAST_SAMPLING_SECONDS = 1
_OVERFIT_RISE = 0.05


@dataclass
class Evaluator:
    held_out: Examples
    trainee: Trainee
    stepper: Stepper
    checkpoints: Checkpoints
    reporter: Reporter
    _last_ended: float = field(default_factory=time.monotonic)
    _can_sample: bool = True

    def evaluate(self, position: Position) -> None:
        if not len(self.held_out):
            return
        step, losses, trained_for = position.step, position.held_out_losses, time.monotonic() - self._last_ended
        self.reporter.emit(events.Phase(name="Evaluating"))
        loss = self.stepper.evaluate(self.held_out)
        self.reporter.emit(events.Eval(step=step, loss=loss))
        self._sample(step, max(_LEAST_SAMPLING_SECONDS, trained_for * _SAMPLING_SHARE))
        if math.isfinite(loss):
            losses[step] = loss
            best = _best_step(losses)
            if best == step > 0:
                self.checkpoints.save_best(position)
            elif best and loss > losses[best] + max(0.02, losses[best] * _OVERFIT_RISE):
                self.reporter.notice(
                    f"Held-out loss has risen since step {best}, so the model is overfitting. That step's weights are "
                    "kept as the checkpoint 'best'. Next time, use fewer epochs or early_stopping."
                )
        self._last_ended = time.monotonic()

    def has_lost_patience(self, position: Position) -> bool:
        patience, losses = self.stepper.spec.early_stopping, position.held_out_losses
        if not patience:
            return False
        best = _best_step(losses)
        return sum(step > best for step in losses) >= patience

    def _sample(self, step: int, seconds: float) -> None:
        strategy = self.stepper.strategy
        if not (self._can_sample and self.stepper.spec.eval_samples) or strategy.has_fixed_shapes:
            return
        try:
            for sample in sample_replies(self.stepper, self.trainee, self.held_out, step, seconds):
                self.reporter.emit(sample)
        except Exception as error:  # A model may train although it cannot generate here.
            if self.stepper.spec.is_distributed:  # The ranks may no longer be in step.
                next_step = "Resume with --set eval_samples=0."
                raise FinetuneError("Writing sample replies failed", summarise(error), next_step) from error
            self._can_sample = False
            self.reporter.notice(f"There are no sample replies, since writing them failed: {summarise(error)}")


def _best_step(losses: dict[int, float]) -> int:
    """Of the trained ones; 0 until there is one."""
    return min((step for step in losses if step), key=losses.__getitem__, default=0)
