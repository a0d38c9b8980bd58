"""Makes a loaded trainer ready for its next step. All ranks call each function together.

A run settles its length and its learning rate once, before its first step. Each outcome is kept in the run's folder,
and what it changes is written to run.yaml, so a resume only reads them.
"""

import contextlib
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from finetune_engine.contract import events
from finetune_engine.contract.errors import RewardError
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.plan.hyperparameters import warmup_steps
from finetune_engine.train.startup import search
from finetune_engine.train.startup.dry_run import memory_dry_run
from finetune_engine.train.startup.kernel_choice import try_suspects
from finetune_engine.train.startup.time_budget import steps_that_fit
from finetune_engine.train.trainer import Trainer
from finetune_engine.util.disk import JsonRecord
from finetune_engine.util.units import format_duration, plural


def run_training(trainer: Trainer[Any]) -> Literal["finished", "stopped"]:
    """Train from the last checkpoint, if there is one, until the end or a stop request."""
    with contextlib.closing(trainer.objective), trainer.checkpoints.finishing_writes():
        try:
            return trainer.train() if prepare_to_train(trainer) else "stopped"
        except RewardError:  # All ranks raise it together, between two steps.
            trainer.save_unsaved_steps()
            raise


def prepare_to_train(trainer: Trainer[Any]) -> bool:
    """Restore the last checkpoint, and do all that comes before the next step. Return False if asked to stop."""
    if not trainer.objective.prepare(trainer.deadline):
        return False
    state = trainer.state = trainer.checkpoints.restore() or trainer.state
    if trainer.is_read_differently:
        state.forget_measurements()
    if fault := trainer.guard.failed_work:
        trainer.retrying_out_of_memory(partial(try_suspects, trainer, fault))
    trainer.guard.settle()
    if trainer.needs_dry_run:
        step_seconds = trainer.retrying_out_of_memory(partial(memory_dry_run, trainer))
        trainer.reporter.report_dry_run(trainer.strategy, step_seconds)
    if state.step == 0:
        _fit_time_budget(trainer)
        if not (_search_learning_rate(trainer) and trainer.objective.begin()):
            return False
    state.learnt_from = trainer.learnt_from()
    start = events.Start(
        step=state.step,
        total_steps=trainer.total_steps,
        train_examples=len(trainer.data.train),
        eval_examples=len(trainer.data.held_out),
        trainable_parameters=trainer.optimizer.total(lambda parameter: parameter.numel()),
    )
    trainer.reporter.emit(start)
    return True


def _fit_time_budget(trainer: Trainer[Any]) -> None:
    """Shorten the run as far as its time budget demands."""
    spec = trainer.spec
    if not spec.time_budget_minutes or trainer.strategy.any_rank(trainer.folder.budget_file.exists()):
        return
    reporter = trainer.reporter
    planned_steps = trainer.total_steps
    record = steps_that_fit(trainer, planned_steps)

    speed = f"At {record.step_seconds:.2g} s a step"
    within = f"in {format_duration(60 * spec.time_budget_minutes)}"
    changes: dict[str, object] = {}
    reason = f"{speed}, all {plural(planned_steps, 'step')} fit {within}."
    if record.steps < planned_steps:
        reason = f"{speed}, {record.steps:,} of the {planned_steps:,} steps fit {within}."
        changes["max_steps"] = record.steps
        scaled_warmup = math.ceil(spec.warmup_steps * record.steps / planned_steps)
        changes["warmup_steps"] = scaled_warmup if "warmup_steps" in spec.set_by_user else warmup_steps(record.steps)
        if record.steps == 1:
            reason = f"{speed}, hardly a step fits {within}. The run takes one, which may take longer than that."
    if spec.searches_learning_rate and not record.has_search:
        changes["search"] = False
        reason += " There is no time for trials of the learning rate."
    reporter.notice(reason)
    _record(trainer, trainer.folder.budget_file, record, changes, reason)


def _search_learning_rate(trainer: Trainer[Any]) -> bool:
    """Have trials choose the learning rate, if they are to. Return False if the run was asked to stop meanwhile."""
    spec = trainer.spec
    reporter = trainer.reporter
    if not spec.searches_learning_rate or trainer.strategy.any_rank(trainer.folder.search_file.exists()):
        return True
    facts = PlanFacts.read(trainer.folder, spec)
    if facts and facts.learning_rate not in (None, spec.learning_rate):
        reporter.notice("There are no trials of the learning rate, since it has been changed in run.yaml.")
        return True
    if len(trainer.data.train) < search.MIN_EXAMPLES:
        reporter.notice("There are too few examples for trials of the learning rate.")
        return True
    if (record := search.search_rate(trainer)) is None:
        return False
    reason = f"Trials chose a learning rate of {record.learning_rate:g}; the planned one was {spec.learning_rate:g}."
    reporter.notice(reason)
    _record(trainer, trainer.folder.search_file, record, {"learning_rate": record.learning_rate}, reason)
    return True


def _record(trainer: Trainer[Any], path: Path, record: JsonRecord, changes: Mapping[str, object], reason: str) -> None:
    trainer.spec = trainer.spec.replace(changes)
    if trainer.strategy.rank == 0:
        trainer.folder.replace_spec(trainer.spec, dict.fromkeys(changes, reason))
        record.write(path)
