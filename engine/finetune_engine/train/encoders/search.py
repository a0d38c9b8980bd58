"""Decides which candidate to try next, and keeps the best so far as the run's result."""

import contextlib
import time
from pathlib import PurePath
from typing import Literal

import numpy as np

from finetune_engine.contract import events
from finetune_engine.contract.errors import CancelledError, FinetuneError, InputError
from finetune_engine.contract.integrity import checksums_of
from finetune_engine.contract.presets import encoder_named, encoders
from finetune_engine.contract.run_folder import ModelMetadata, RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities, release_cached_memory
from finetune_engine.infer.scoring.verdict import compare
from finetune_engine.model.card import write_card
from finetune_engine.model.encoder.backbone import Backbone, save_predictor
from finetune_engine.model.encoder.standalone import Predictor, Result
from finetune_engine.model.structure.facts import describe_model
from finetune_engine.model.weights.files import fetch_config
from finetune_engine.plan.encoders import (
    MIN_EPOCHS,
    choose_tuning,
    reason_not_to_tune,
    tunes_after_one_head,
)
from finetune_engine.plan.estimates.encoders import TRAINING_COST
from finetune_engine.plan.hyperparameters import SpecBuilder
from finetune_engine.run_data.held_out import save_held_out, saved_task_facts
from finetune_engine.run_data.loading import load_data
from finetune_engine.run_data.same_inputs import read_from
from finetune_engine.run_data.validation import Validation
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.encoders.frozen import FrozenEncoders
from finetune_engine.train.encoders.rows import Rows, validated_rows
from finetune_engine.train.encoders.tuning import Supervised, left_out, load_trainer
from finetune_engine.train.failures import ended_worse_warning
from finetune_engine.train.startup.preparation import run_training
from finetune_engine.train.startup.time_budget import deadline_of
from finetune_engine.train.state import check_unchanged
from finetune_engine.train.telemetry import Reporter
from finetune_engine.util.disk import atomic_dir, remove_atomically
from finetune_engine.util.units import format_duration, plural

_PERFECT_SCORE = 0.995
_USABLE_SHARE = 0.85
_ONE_STANDARD_ERROR = 0.32
"""The p-value of such a lead. A smaller one goes to the head, which has more rows behind it than its score had."""
_HEAD_STEP = 1
"""A head is one convex fit, which counts as one step."""


class CandidateSearch:
    def __init__(self, folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter) -> None:
        self._folder = folder
        self._spec = spec
        self._strategy = strategy
        self._reporter = reporter
        self._deadline = deadline_of(folder, spec, time.time())
        renderer, self._data = load_data(spec, reporter.progress, folder)
        reporter.notices(self._data.notices)
        if check_unchanged(folder, spec, self._data):  # The same file is now read differently.
            remove_atomically(folder.checkpoints_dir)
        save_held_out(folder, self._data, renderer)
        facts = saved_task_facts(folder.held_out_dir)
        assert facts
        saved = Validation.read(folder.validation_file) if folder.model_dir.is_dir() else None
        if saved is None or saved.data_fingerprint != self._data.fingerprint:
            saved = Validation(data_fingerprint=self._data.fingerprint, rows=validated_rows(self._data))
        self._record = saved
        self._rows = Rows.of(facts, saved.rows)
        self._note = ModelMetadata(
            step=_HEAD_STEP,
            data_format=self._data.train.store.summary.format,
            auto_class="AutoModel",
            data_fingerprint=self._data.fingerprint,
            read_from=read_from(spec, self._data),
        )
        self._must_tune = not spec.chooses_method and spec.method != "head"
        self._warning: str | None = None

    def run(self) -> Literal["finished", "stopped"]:
        try:
            if not self._record.is_tuning:
                self._plan_tuning(self._try_heads())
        except CancelledError:
            return "stopped"
        release_cached_memory()
        if self._record.is_tuning and self._tune() == "stopped":
            return "stopped"
        record = self._record
        remove_atomically(self._folder.checkpoints_dir)
        changes = {"model": record.model, "revision": record.revision, "method": record.method}
        reasons = dict.fromkeys(("model", "method"), "The best of the candidates that the run has tried.")
        self._folder.replace_spec(self._folder.read_spec().replace(changes), reasons)
        write_card(self._folder, self._folder.model_dir, "result")
        self._reporter.emit(events.Outcome(step=ModelMetadata.read(self._folder.model_dir).step, warning=self._warning))
        return "finished"

    def _try_heads(self) -> FrozenEncoders:
        """Join one encoder after another, for as long as more of them may help and there is time."""
        frozen = FrozenEncoders(self._rows, self._progress)
        names = [name for name in self._spec.candidates if encoder_named(name).embeds] or [self._spec.model]
        fitting_seconds = 0.0
        for name in names:
            if frozen.backbones:
                if self._must_tune or self._score >= _PERFECT_SCORE or self._tunes_next(frozen):
                    break
                if (seconds := self._reading_seconds(frozen, name) + 2 * fitting_seconds) > self._seconds_left:
                    self._reporter.notice(f"{name} is not tried, since it would take {format_duration(seconds)}.")
                    continue
            began = time.perf_counter()
            try:
                backbone = Backbone.load(self._spec_of(name), self._strategy.device, self._progress)
            except InputError as error:
                if not frozen.backbones:
                    raise
                self._reporter.notice(f"{name} is not tried. {error.cause}")
                continue
            frozen.add(backbone, PurePath(name).name)
            if cut := frozen.embedders[-1].cut_texts:
                limit = f"{backbone.reading.max_length:,} tokens"
                self._reporter.notice(f"{name} reads only the first {limit} of {plural(cut, 'text')}.")
            read_at = time.perf_counter()
            self._offer_head(frozen, began)
            fitting_seconds = time.perf_counter() - read_at
        return frozen

    def _offer_head(self, frozen: FrozenEncoders, began: float) -> None:
        validated = frozen.cross_validate()
        answers = self._rows.task.answers(self._rows.texts, validated.results)
        score = self._rows.score(answers)
        is_best = self._record.score is None or score > self._record.score
        if is_best:
            predictor = frozen.predictor(validated)
            for row, answer, result, suspicion in zip(self._record.rows, answers, *validated[1:], strict=True):
                row.answer, row.confidence, row.suspicion = answer.text, answer.confidence, round(float(suspicion), 4)
                row.suggested = self._suggestion(row.reference, answer.text, result)
            self._keep(predictor, frozen.backbones, "head", score, _HEAD_STEP)
        self._report(frozen.backbones, "head", score, len(answers), began, is_best)

    def _suggestion(self, reference: str, answer: str, result: Result) -> str:
        others = [label for label in result.probabilities if label != reference]
        return others[0] if self._rows.facts.info.has_labels and others else answer

    def _tunes_next(self, frozen: FrozenEncoders) -> bool:
        is_wanted = self._spec.chooses_method and tunes_after_one_head(self._spec, self._rows_per_label, self._score)
        return is_wanted and bool(self._affordable_tunings(frozen))

    def _affordable_tunings(self, frozen: FrozenEncoders) -> list[str]:
        """Return the models that there is time to fine-tune, from the smallest to the largest."""
        return [
            name
            for name in self._tunable_models
            if MIN_EPOCHS * TRAINING_COST * self._reading_seconds(frozen, name) <= self._seconds_left
        ]

    def _plan_tuning(self, frozen: FrozenEncoders) -> None:
        """Write the fine-tuning to run.yaml, if the run is to try one."""
        spec = self._spec
        if not (self._must_tune or spec.chooses_method) or not self._tunable_models:
            return
        affordable = self._affordable_tunings(frozen)
        on_cpu = capabilities(self._strategy.device).is_cpu
        if not self._must_tune:
            is_cheap = "time_budget_minutes" in spec.set_by_user or not on_cpu
            reason = reason_not_to_tune(spec, self._rows_per_label, self._score, is_cheap)
            if reason := reason or (None if affordable else "It does not fit the time that is left."):
                self._reporter.notice(f"Fine-tuning is not tried. {reason}")
                return
        name = (affordable or self._tunable_models[:1])[-1]
        try:
            choices = SpecBuilder(self._spec_of(name))
        except InputError as error:
            if self._must_tune:
                raise
            self._reporter.notice(f"{name} is not tried. {error.cause}")
            return
        choices.choose("method", "full", "It is tried after the heads, and kept if it scores better.")
        trained = self._rows.select(~left_out(self._rows)).texts
        tokens = sum(len(window.ids) for own in frozen.embedders[0].windows(trained) for window in own)
        choose_tuning(choices, self._layer_parameters(frozen, name), len(trained), tokens, on_cpu)
        self._spec = choices.spec
        self._folder.replace_spec(self._spec, choices.reasons)
        self._record.is_tuning = True
        self._record.write(self._folder.validation_file)

    def _tune(self) -> Literal["finished", "stopped"]:
        began = time.perf_counter()
        try:
            trainer = load_trainer(
                self._spec, self._data, self._rows, self._note, self._strategy, self._reporter, self._deadline
            )
            status = run_training(trainer)
        except FinetuneError as error:
            if self._must_tune or self._folder.checkpoints():
                raise
            self._reporter.notice(f"Fine-tuning has failed, so the head is the result. {error.title}. {error.cause}")
            return "finished"
        if status == "stopped" and not (self._must_tune and trainer.result_step):
            return status
        assert isinstance(trainer.objective, Supervised)
        tuned = trainer.objective.finished()
        is_left_out = left_out(self._rows)
        rows = self._rows.select(is_left_out)
        answers = rows.task.answers(rows.texts, tuned.results)
        score = rows.score(answers)
        validated = [self._record.rows[index] for index in np.flatnonzero(is_left_out)]
        of_head = [row.as_answer() for row in validated]
        outcome = compare(rows.scorer.metric, *(rows.scorer.sample(dict(enumerate(one))) for one in (of_head, answers)))
        head_score = outcome.base
        if is_best := self._must_tune or (score > head_score and outcome.p_value < _ONE_STANDARD_ERROR):
            for row in self._record.rows:
                row.answer = row.confidence = None
            for row, answer in zip(validated, answers, strict=True):
                row.answer, row.confidence = answer.text, answer.confidence
            self._keep(tuned.predictor, [tuned.backbone], self._spec.method, score, trainer.result_step)
            self._warning = ended_worse_warning(trainer.state, self._spec) if self._must_tune else None
        self._report([tuned.backbone], self._spec.method, score, len(answers), began, is_best)
        if not self._must_tune:
            self._reporter.notice(
                f"On the same rows, fine-tuning scores {score:.3f} and the best head {head_score:.3f}."
            )
        return status

    def _keep(self, predictor: Predictor, backbones: list[Backbone], method: str, score: float, step: int) -> None:
        """Make a candidate the run's result."""
        self._reporter.emit(events.Phase(name="Saving the model"))
        with atomic_dir(self._folder.model_dir) as staged:
            save_predictor(predictor, backbones, staged)
            self._note.model_copy(update={"step": step, "checksums": checksums_of(staged)}).write(staged)
        for outdated in (self._folder.score_file, self._folder.eval_file):  # Every head has the same step.
            outdated.unlink(missing_ok=True)
        record = self._record
        record.model, record.revision = backbones[-1].reading.name, backbones[-1].revision
        record.method, record.score = method, score
        record.write(self._folder.validation_file)

    def _report(
        self, backbones: list[Backbone], method: str, score: float, rows: int, began: float, is_best: bool
    ) -> None:
        candidate = events.Candidate(
            model=" + ".join(backbone.reading.name for backbone in backbones),
            method=method,
            metric=self._rows.scorer.metric,
            score=score,
            rows=rows,
            seconds=time.perf_counter() - began,
            is_best=is_best,
        )
        self._reporter.emit(candidate)

    def _spec_of(self, name: str) -> Spec:
        """Return the spec with this model, pinned to its commit."""
        if name == self._spec.model:
            return self._spec
        unpinned = self._spec.replace({"model": name, "revision": None})
        return unpinned.replace({"revision": fetch_config(unpinned).revision})

    def _layer_parameters(self, frozen: FrozenEncoders, name: str) -> int:
        if loaded := [one for one in frozen.backbones if one.reading.name == name]:
            return loaded[0].layer_parameters
        if (listed := encoder_named(name)) not in encoders():
            with contextlib.suppress(InputError):  # It is reported when the model is loaded.
                facts = describe_model(self._spec_of(name))
                return facts.parameters - facts.embedding_parameters
            return 0
        return listed.layer_parameters

    def _reading_seconds(self, frozen: FrozenEncoders, name: str) -> float:
        return frozen.seconds_per_parameter * self._layer_parameters(frozen, name)

    def _progress(self, name: str, fraction: float | None) -> None:
        if self._folder.stop_requested():
            raise CancelledError("Stopped", "The run was asked to stop.", "Resume it.")
        self._reporter.progress(name, fraction)
        self._reporter.report_memory_if_due(self._strategy)

    @property
    def _tunable_models(self) -> list[str]:
        return [
            name
            for name in self._spec.candidates or [self._spec.model]
            if encoder_named(name).tunes or not self._spec.candidates
        ]

    @property
    def _score(self) -> float:
        return self._record.score or 0

    @property
    def _rows_per_label(self) -> float:
        return len(self._rows.texts) / max(1, len(self._rows.facts.labels))

    @property
    def _seconds_left(self) -> float:
        return (self._deadline - time.time()) * _USABLE_SHARE
