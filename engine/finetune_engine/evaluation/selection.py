"""Chooses the examples that a run is scored on: its held-out ones, or those in a file."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.tasks import free_task
from finetune_engine.data.formats.trained_columns import lacking_columns
from finetune_engine.data.tokens.prepare import PreparedSource, prepare_eval_data
from finetune_engine.infer.open_run import OpenRun
from finetune_engine.run_data import split
from finetune_engine.run_data.held_out import cases_of
from finetune_engine.run_data.trained_rows import TrainedRows
from finetune_engine.tasks.base import EvalCase, TaskFacts
from finetune_engine.util.units import plural

_DEFAULT_MAX_LENGTH = 2048


@dataclass
class Selection:
    """Chooses the examples to evaluate on, and collects what the user should know of them."""

    models: OpenRun
    max_rows: int | None
    notices: list[str]

    def held_out(self, settings: Mapping[str, object]) -> list[EvalCase]:
        if settings.keys() - {"task"}:
            cause = "The held-out examples are kept as they were read, so only task can be set for them."
            raise InputError("Invalid setting", cause, "Add --data, or leave out the other settings.")
        if not (cases := self.models.record.held_out()):
            raise InputError("Nothing was held out", "This run trained on all its examples.", "Give some with --data.")
        return [cases[index] for index in self.sample(len(cases))]

    def read_file(self, data: str, settings: Mapping[str, object]) -> PreparedSource:
        """Read the user's test data as the run read its own, with a notice of the rows that are unusable."""
        models, spec = self.models, self.models.spec
        eval_split = settings.get("data_split", spec.eval_split if data == spec.eval_data else None)
        # `prepare_eval_data` applies the config, the encoding and the commit only to the data that they were set for.
        inherited = {} if data == spec.data else {"data_config": None, "encoding": None, "data_revision": None}
        inherited |= {} if data == spec.eval_data else {"eval_revision": None}
        inherited |= {"columns.prompt": None} if "prompt_template" in settings else {}
        eval_spec = spec.with_only(data).replace({**inherited, **settings, "eval_data": data, "eval_split": eval_split})
        trained_roles = {}
        with contextlib.suppress(FinetuneError):  # An old run has no record of them, and its data may be gone.
            trained_roles = models.record.task_facts().roles
        prepared = prepare_eval_data(eval_spec, models.renderer, self._max_length(), models.progress, trained_roles)
        self.notices += lacking_columns(trained_roles, prepared.examples.store.summary.roles)
        if prepared.examples.store.is_plain_text != models.is_trained_on_text:
            cause = "One of it and the training data is plain text, and the other has prompts and replies."
            raise InputError("The data does not suit the model", cause, "To answer prompts alone, use `predict`.")
        if dropped := prepared.dropped():
            lost = f"{plural(len(dropped), 'row')} could not be used; {dropped[0].place} {dropped[0].reason}."
            self.notices.append(lost)
        return prepared

    def from_file(self, data: str, settings: Mapping[str, object]) -> list[EvalCase]:
        """Return the examples in the user's test data, without those that the run or an ancestor has trained on."""
        prepared = self.read_file(data, settings)
        examples = prepared.examples.select(~self._trained_rows().among(prepared.examples))
        if not len(examples):
            next_step = "Give rows that it has not seen. To find wrong rows in its training data, use `audit`."
            raise InputError("Nothing is left to test on", "The model has trained on all of these rows.", next_step)
        if trained := len(prepared.examples) - len(examples):
            self.notices.append(f"This leaves out {plural(trained, 'example')} that the model has trained on.")
        return cases_of(prepared, examples.select(self.sample(len(examples))))

    def task_facts(self, requested: str | None) -> TaskFacts:
        try:
            return self.models.record.task_facts(requested)
        except FinetuneError:
            if requested:
                raise
        self.notices.append("The training data is gone or has changed, so the replies are scored as free text.")
        return self.models.record.task_facts(free_task(self.models.is_trained_on_text))

    def _trained_rows(self) -> TrainedRows:
        try:
            return self.models.record.trained_rows()
        except FinetuneError:
            self.notices.append("The training data is gone or has changed, so its rows cannot be left out of these.")
            return self.models.record.inherited_rows()

    def _max_length(self) -> int:
        """Return the longest example to evaluate. A planned `max_length` fits the training data, and not all data."""
        spec = self.models.spec
        if spec.max_length and (self.models.is_trained_on_text or "max_length" in spec.set_by_user):
            return spec.max_length
        return min(max(spec.max_length or 0, _DEFAULT_MAX_LENGTH), self.models.context_length)

    def sample(self, count: int) -> np.typing.NDArray[np.intp]:
        size = min(self.max_rows or count, count)
        if size < count:
            self.notices.append(f"This is a seeded sample of {size:,} of the {count:,} examples.")
        return split.sample_indices(count, size, self.models.spec.seed)
