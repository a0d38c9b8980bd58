"""Finds a run's held-out examples and its task, in the run's own copy or else in the data that it was trained on."""

from collections.abc import Mapping
from functools import cached_property

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Columns, Spec
from finetune_engine.data.eval_cases import EvalCase, cases_of, saved_held_out, saved_task_facts
from finetune_engine.data.loading import load_data
from finetune_engine.data.prepare import RunData
from finetune_engine.data.tasks import TaskFacts, count_labels, gather_task_facts, labels_of, recognise_task
from finetune_engine.infer.run_models import RunModels
from finetune_engine.util.progress import Progress

_ASSUMED_LONGEST_REPLY = 512
_USAGE_KEYS = (
    *(f"columns.{name}" for name in Columns.model_fields),
    *("data_config", "data_split", "encoding", "system_prompt", "task"),
)
"""The keys that `eval` and `predict` take. They say how to read the new data, and how to answer it."""


def check_usage_settings(settings: Mapping[str, object]) -> None:
    if refused := [key for key in settings if key not in _USAGE_KEYS]:
        cause = f"{', '.join(refused)} cannot be set when a model is used."
        raise InputError("Invalid setting", cause, f"Set only {', '.join(_USAGE_KEYS)}.")


class TrainingRecord:
    """A run of format version 1 has no copy of its own, so its data file is read, and must be as it was."""

    def __init__(self, models: RunModels, progress: Progress) -> None:
        self._models = models
        self._progress = progress

    def held_out(self) -> list[EvalCase]:
        if (saved := saved_held_out(self._models.folder)) is not None:
            return saved
        return cases_of(self.data.held_out_source, self.data.held_out)

    def task_facts(self, settings: Mapping[str, object]) -> TaskFacts:
        """Return the facts of the run's task, or of the one that `settings` asks for in its place."""
        requested = Spec.from_keys({"model": self._models.spec.model, "task": settings.get("task")}, ()).task
        if (saved := saved_task_facts(self._models.folder)) and requested in (None, saved.task):
            return saved
        if requested == ("text" if self._models.is_trained_on_text else "chat"):  # Free text can do without the data.
            roles, longest_reply = (saved.roles, saved.longest_reply) if saved else ({}, _ASSUMED_LONGEST_REPLY)
            return TaskFacts(task=requested, roles=roles, longest_reply=longest_reply)
        renderer = self._models.renderer
        task = recognise_task(self.data.train, renderer, requested or self.data.task)
        if task == "classification":
            count_labels(labels_of(self.data.train, renderer))  # This raises if there are too many.
        return gather_task_facts(self.data.train, renderer, task)

    @cached_property
    def data(self) -> RunData:
        spec = self._models.spec
        next_step = "Put it back as it was. Without it, use `eval --data`, or `predict --set task=chat`."
        try:
            _, data = load_data(spec, self._progress)
        except InputError as error:
            raise InputError("The training data cannot be read", error.cause, next_step) from None
        if self._models.note.data_fingerprint not in (None, data.fingerprint):
            cause = f"{', '.join(spec.source_paths)} has changed, so its labels and held-out examples are not known."
            raise InputError("The data has changed", cause, next_step)
        return data
