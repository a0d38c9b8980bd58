"""Finds what a run was trained on, in the run's own records or else in its data."""

from functools import cached_property

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import ResultNote, RunFolder
from finetune_engine.contract.spec import Task
from finetune_engine.data.eval_cases import EvalCase, cases_of, saved_held_out, saved_task_facts
from finetune_engine.data.loading import load_data
from finetune_engine.data.prepare import RunData
from finetune_engine.data.tasks import TaskFacts, count_labels, gather_task_facts, labels_of, recognise_task
from finetune_engine.data.trained_rows import TrainedRows
from finetune_engine.util.progress import Progress

_ASSUMED_LONGEST_REPLY = 512


class TrainingRecord:
    """A run of format version 1 has no records of its own, so its data file is read, and must be as it was."""

    def __init__(self, folder: RunFolder, note: ResultNote, progress: Progress, next_step: str = "") -> None:
        """`next_step` says what else the user can do if the data is needed, and is gone or has changed."""
        self._folder = folder
        self._note = note
        self._progress = progress
        self._alternative = next_step

    def held_out(self) -> list[EvalCase]:
        if (saved := saved_held_out(self._folder)) is not None:
            return saved
        return cases_of(self.data.held_out_source, self.data.held_out)

    def inherited_rows(self) -> TrainedRows:
        """Return the rows that the run's ancestors have trained on."""
        return TrainedRows.read(self._folder.parent_dir) or TrainedRows()

    def trained_rows(self) -> TrainedRows:
        """Return the rows that the run or one of its ancestors has trained on."""
        own = TrainedRows.read(self._folder.held_out_dir) or TrainedRows.of(self.data.train, self.data.held_out)
        return self.inherited_rows() + own

    def task_facts(self, requested: Task | None = None) -> TaskFacts:
        """Return the facts of the run's task, or of the one that is requested in its place."""
        if (saved := saved_task_facts(self._folder.held_out_dir)) and requested in (None, saved.task):
            return saved
        if requested == ("text" if self._note.data_format == "text" else "chat"):  # Free text can do without the data.
            roles, longest_reply = (saved.roles, saved.longest_reply) if saved else ({}, _ASSUMED_LONGEST_REPLY)
            return TaskFacts(task=requested, roles=roles, longest_reply=longest_reply)
        renderer = self.data.source.renderer
        task = recognise_task(self.data.train, renderer, requested or self.data.task)
        if task == "classification":
            count_labels(labels_of(self.data.train, renderer))  # This raises if there are too many.
        return gather_task_facts(self.data.train, renderer, task).following(saved_task_facts(self._folder.parent_dir))

    @cached_property
    def data(self) -> RunData:
        spec = self._folder.read_spec()
        try:
            _, data = load_data(spec, self._progress, self._folder)
        except InputError as error:
            next_step = f"If it has moved, add --set data=PATH. {self._alternative}".strip()
            self._folder.require_inputs(spec, "model")
            raise InputError("The training data cannot be read", error.cause, next_step) from None
        if self._note.data_fingerprint not in (None, data.fingerprint):
            cause = f"{', '.join(spec.source_paths)} has changed, so its labels and held-out examples are not known."
            raise InputError("The data has changed", cause, f"Put it back as it was. {self._alternative}".strip())
        return data
