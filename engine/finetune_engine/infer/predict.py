"""The `predict` command: answers every row of a table, in constant memory, and goes on after an interruption.

The data is read three times: to count its rows and columns, to answer them into a journal, and to write the result.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.inference import PredictReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data import names
from finetune_engine.data.prompts import PromptTable
from finetune_engine.data.records import BadRow, Conversation, RowError, WarningLog
from finetune_engine.data.sources import open_source
from finetune_engine.data.table_files import Record, check_row_limit, new_table_path, write_table
from finetune_engine.data.tasks import TaskFacts
from finetune_engine.data.training_record import TrainingRecord
from finetune_engine.infer.answers import Answer, Answerer, OnProgress
from finetune_engine.infer.classifier import calibrate, classify
from finetune_engine.infer.journal import Journal, Prediction
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.usage_settings import WITHOUT_TRAINING_DATA, usage_spec
from finetune_engine.model.generate import max_context
from finetune_engine.util.progress import Progress

_LABELS_PER_CHUNK = 1024
_REPLIES_PER_CHUNK = 128
"""An interruption loses at most one chunk. A larger chunk has more prefixes to share, and keeps the batch fuller."""
_ADDED_COLUMNS = Prediction._fields


def predict(
    folder: RunFolder, data: str, out: str, settings: Mapping[str, object], checkpoint: str | None, progress: Progress
) -> PredictReport:
    """Write `out` with every row and column of `data`, and each row's prediction. `settings` are spec keys."""
    spec = usage_spec(settings)
    path = new_table_path(out)
    models = RunModels(folder, checkpoint, progress)
    record = TrainingRecord(folder, models.note, progress, WITHOUT_TRAINING_DATA)
    facts = record.task_facts(spec.task)
    progress("Reading the data", None)
    source = open_source(data, spec.data_config, spec.data_split, ["test", "train"], preview=False)
    table = PromptTable(source, spec, facts.roles)
    warnings = WarningLog()
    row_count, columns = _survey(table, warnings)
    check_row_limit(path, row_count)

    with Journal.open(path, job=(source.fingerprint(), models.identity, sorted(settings.items()))) as journal:
        resumed_rows = journal.rows
        with models.using(base=False) as model:
            answerer = Answerer(models, model, facts)
            temperature = 1.0
            if facts.task == "classification":
                calibration = calibrate(models, answerer, record.held_out(), progress)
                temperature = calibration.temperature
                models.notices += calibration.notices()
            predictor = _Predictor(models, answerer, facts, spec.system_prompt, max_context(model), temperature)
            _answer_remaining_rows(table, row_count, predictor, journal, progress)
        progress(f"Writing {path.name}", None)
        problems = WarningLog()
        unanswered_rows = 0
        for row, prediction in enumerate(journal.read(), 1):
            unanswered_rows += prediction.prediction is None
            if prediction.problem:
                problems.add_for_row("The `problem` column says why a prediction is missing or unfinished", row)
        added = _ADDED_COLUMNS if problems.messages() else _ADDED_COLUMNS[:-1]
        renamed = _without_clashes(columns, warnings)
        notices = write_table(path, [*renamed.values(), *added], partial(_records, table, renamed, journal))
        journal.delete()
    return PredictReport(
        out=str(path),
        task=facts.task,
        rows=row_count,
        predicted_rows=row_count - unanswered_rows,
        resumed_rows=resumed_rows,
        notices=[*warnings.messages(), *problems.messages(), *notices, *models.notices],
    )


def _survey(table: PromptTable, warnings: WarningLog) -> tuple[int, list[str]]:
    """Return the number of rows, and every column that any of them has."""
    row_count = 0
    columns: dict[str, object] = {}
    for cells, _ in table.rows(warnings):
        row_count += 1
        columns |= dict.fromkeys(cells)
    if not row_count:
        cause = " ".join(["It has no rows.", *warnings.messages()])
        raise InputError("The data is empty", cause, "Choose a file that holds prompts.")
    return row_count, list(columns)


def _without_clashes(columns: list[str], warnings: WarningLog) -> dict[str, str]:
    """Return each input column's name in the output, which differs only if one of ours has that name."""
    renamed = {}
    for column in columns:
        name = column
        while names.normalise(name) in _ADDED_COLUMNS or (name != column and name in columns):
            name += " (input)"
        if name != column:
            warnings.add(f"The data's own column '{column}' is kept as '{name}'.")
        renamed[column] = name
    return renamed


def _records(table: PromptTable, renamed: dict[str, str], journal: Journal) -> Iterator[Record]:
    for (cells, _), prediction in zip(table.rows(WarningLog()), journal.read(), strict=True):
        yield {renamed[column]: value for column, value in cells.items()} | prediction._asdict()


@dataclass(frozen=True)
class _Predictor:
    models: RunModels
    answerer: Answerer
    facts: TaskFacts
    system_prompt: str | None
    context_length: int
    temperature: float

    def predict(self, rows: Sequence[Conversation | BadRow], on_progress: OnProgress) -> list[Prediction]:
        prompts = list(map(self._prompt_or_problem, rows))
        answers = iter(self._answer([prompt for prompt in prompts if isinstance(prompt, list)], on_progress))
        return [
            Prediction(None, None, f"The row {prompt.rstrip('.')}.")
            if isinstance(prompt, str)
            else self._as_prediction(next(answers))
            for prompt in prompts
        ]

    def _prompt_or_problem(self, row: Conversation | BadRow) -> list[int] | str:
        if isinstance(row, BadRow):
            return row.reason
        try:
            ids = self.models.prompt_ids(row.messages, self.system_prompt, row.tools, row.template_kwargs)
        except RowError as error:
            return str(error)
        if len(ids) > (limit := self.context_length - self.answerer.min_reply_room):
            return f"is too long: its prompt has {len(ids):,} tokens, and the model has room for {limit:,}"
        return ids

    def _answer(self, prompts: list[list[int]], on_progress: OnProgress) -> list[Answer]:
        if self.facts.task == "classification":
            return classify(self.answerer, prompts, self.temperature, on_progress)
        if self.facts.task == "text":
            return self.answerer.as_text(prompts, self.models.default_reply_tokens, on_progress)
        answer = self.answerer.as_json if self.facts.task == "extraction" else self.answerer.as_text
        return answer(prompts, self.facts.reply_limit, on_progress)

    def _as_prediction(self, answer: Answer) -> Prediction:
        if answer.has_stopped or self.facts.task == "text":
            return Prediction(answer.text.strip(), answer.confidence, None)
        problem = f"The reply was cut off after {len(answer.reply_ids):,} tokens."
        return Prediction(None if self.facts.task == "extraction" else answer.text.strip(), None, problem)


def _answer_remaining_rows(
    table: PromptTable, row_count: int, predictor: _Predictor, journal: Journal, progress: Progress
) -> None:
    def report(chunk_rows: int, fraction: float) -> None:
        progress(f"Predicting {row_count:,} rows", (journal.rows + fraction * chunk_rows) / row_count)

    chunk_size = _LABELS_PER_CHUNK if predictor.facts.task == "classification" else _REPLIES_PER_CHUNK
    remaining = itertools.islice(table.rows(WarningLog()), journal.rows, None)
    while chunk := [row for _, row in itertools.islice(remaining, chunk_size)]:
        journal.append(predictor.predict(chunk, partial(report, len(chunk))))
