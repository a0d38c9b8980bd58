"""The `predict` command: answers every row of a table, in constant memory, and goes on after an interruption.

The data is read several times: to count its rows and columns, to answer them into a journal, and to write the result.
Those reads are of a copy, so that they agree even if the user saves the file meanwhile.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.inference import PredictReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data import names
from finetune_engine.data.formats.prompts import PromptTable
from finetune_engine.data.output.pass_through import StoredTable
from finetune_engine.data.output.table_files import XLSX_MAX_CHARS, Record, check_fits, new_table_path, writing
from finetune_engine.data.records import BadRow, Conversation, RowError, WarningLog
from finetune_engine.data.rendering.plain import input_text
from finetune_engine.data.sources import Source, open_source
from finetune_engine.infer.answers import Answerer, OnProgress
from finetune_engine.infer.calibration import calibrate
from finetune_engine.infer.encoder_run import TEXTS_PER_CHUNK, EncoderRun, open_result
from finetune_engine.infer.journal import Journal, Prediction
from finetune_engine.infer.run_models import WITHOUT_TRAINING_DATA, usage_spec
from finetune_engine.tasks.base import Answer
from finetune_engine.util.disk import remove_tree
from finetune_engine.util.progress import Progress

_LABELS_PER_CHUNK = 1024
_REPLIES_PER_CHUNK = 128
"""An interruption loses at most one chunk. A larger chunk has more prefixes to share, and keeps the batch fuller."""
_RESERVED_COLUMNS = ("prediction", "confidence", "problem")

Chunk = list[Conversation | BadRow]
Ask = Callable[[Chunk, OnProgress], list[Prediction]]


def predict(
    folder: RunFolder, data: str, out: str, settings: Mapping[str, object], checkpoint: str | None, progress: Progress
) -> PredictReport:
    """Write `out` with every row and column of `data`, and each row's prediction. `settings` are spec keys."""
    spec = usage_spec(settings)
    path = new_table_path(out)
    models = open_result(folder, checkpoint, progress, WITHOUT_TRAINING_DATA, spec.task)
    facts = models.record.task_facts(spec.task)
    progress("Reading the data", None)
    source = open_source(data, spec.data_config, spec.data_split, ["test", "train"], preview=False)
    fingerprint = source.fingerprint()
    warnings = WarningLog()

    with (
        Journal.open(path, job=(fingerprint, models.identity, sorted(settings.items()))) as journal,
        _private_copy(source, fingerprint, path) as copy,
    ):
        table = PromptTable(copy, spec, facts.roles)
        row_count = _count_rows(table, warnings)
        stored = StoredTable(copy, spec, keeps_every_row=True)
        columns = list(dict.fromkeys(column for row in stored.rows() for column in row.cells))
        check_fits(path, (row.cells for row in stored.rows()))
        resumed_rows = journal.rows
        if isinstance(models, EncoderRun):
            models.expect_many(row_count)
            _answer_remaining_rows(table, row_count, partial(_ask_encoder, models), TEXTS_PER_CHUNK, journal, progress)
            models.notices = models.take_notices()
        else:
            with models.using(base=False) as model:
                answerer = Answerer(models, model, facts)
                calibrate(answerer, progress)
                chunk_size = _LABELS_PER_CHUNK if facts.info.has_labels and not facts.reasons else _REPLIES_PER_CHUNK
                ask = partial(_ask_language_model, answerer, spec.system_prompt)
                _answer_remaining_rows(table, row_count, ask, chunk_size, journal, progress)
        progress(f"Writing {path.name}", None)
        problems = WarningLog()
        unanswered_rows = 0
        filled = {"prediction", "confidence"}
        for row, values in enumerate(_added_values(journal, path), 1):
            unanswered_rows += values["prediction"] is None
            filled.update(column for column, value in values.items() if value)
            if values["problem"]:
                problems.add_for_row("The `problem` column says why a prediction is missing or unfinished", row)
        added = [column for column in Prediction._fields if column in filled]
        renamed = _without_clashes(columns, {*_RESERVED_COLUMNS, *added}, warnings)
        notices = stored.write_with_columns(path, renamed, added, partial(_added_values, journal, path))
        journal.delete()
    if _has_changed(source, fingerprint):
        notices.append(f"The data was changed meanwhile. {path.name} has its rows as they were at the start.")
    return PredictReport(
        out=str(path),
        task=facts.task,
        rows=row_count,
        predicted_rows=row_count - unanswered_rows,
        resumed_rows=resumed_rows,
        notices=[*warnings.messages(), *problems.messages(), *notices, *models.notices],
    )


@contextlib.contextmanager
def _private_copy(source: Source, fingerprint: str, out: Path) -> Iterator[Source]:
    """Yield a copy of the data beside the output. The journal's lock keeps other calls away from it."""
    folder = out.with_name(f".{out.name}.input")
    remove_tree(folder)  # A call that was killed has left it.
    try:
        with writing(out):
            copy = source.copied_to(folder)
        if copy is not source and copy.fingerprint() != fingerprint:
            raise InputError("The data is being changed", "It was saved while it was read.", "Run the command again.")
        yield copy
    finally:
        remove_tree(folder)


def _has_changed(source: Source, fingerprint: str) -> bool:
    try:
        return source.fingerprint() != fingerprint
    except (OSError, InputError):  # It has been moved or deleted.
        return True


def _count_rows(table: PromptTable, warnings: WarningLog) -> int:
    if not (row_count := sum(1 for _ in table.rows(warnings))):
        cause = " ".join(["It has no rows.", *warnings.messages()])
        raise InputError("The data is empty", cause, "Choose a file that holds prompts.")
    return row_count


def _without_clashes(columns: list[str], ours: set[str], warnings: WarningLog) -> dict[str, str]:
    """Return each input column's name in the output, which differs only if one of ours has that name."""
    renamed = {}
    for column in columns:
        name = column
        while names.normalise(name) in ours or (name != column and name in columns):
            name += " (input)"
        if name != column:
            warnings.add(f"The data's own column '{column}' is kept as '{name}'.")
        renamed[column] = name
    return renamed


def _added_values(journal: Journal, out: Path) -> Iterator[Record]:
    """Yield each row's added cells. A text that is too long for a sheet costs only its own cell."""
    for prediction in journal.read():
        values = prediction._asdict()
        for column in ("reasoning", "prediction") if out.suffix.lower() == ".xlsx" else ():
            if len(str(values[column])) > XLSX_MAX_CHARS:
                values |= {column: None, "problem": f"The {column} is too long for a sheet's cell. Write a CSV file."}
        yield values


def _answer_remaining_rows(
    table: PromptTable, count: int, ask: Ask, chunk_size: int, journal: Journal, progress: Progress
) -> None:
    def report(chunk_rows: int, fraction: float) -> None:
        progress(f"Predicting {count:,} rows", (journal.rows + fraction * chunk_rows) / count)

    rows = itertools.islice(table.rows(WarningLog()), journal.rows, None)
    while chunk := [row for _, row in itertools.islice(rows, chunk_size)]:
        journal.append(ask(chunk, partial(report, len(chunk))))


def _ask_encoder(run: EncoderRun, chunk: Chunk, on_progress: OnProgress) -> list[Prediction]:
    on_progress(0)
    predictions, prompts, texts = {}, {}, []
    for index, row in enumerate(chunk):
        try:
            if isinstance(row, BadRow):
                raise RowError(row.reason)
            texts.append(run.input_of(prompt := input_text(row.messages)))
            prompts[index] = prompt
        except RowError as error:
            predictions[index] = _unasked(str(error))
    for (index, prompt), answer in zip(prompts.items(), run.task.answers(texts, run.results(texts)), strict=True):
        predictions[index] = Prediction(run.task.prediction(prompt, answer.text), answer.confidence)
    return [predictions[index] for index in range(len(chunk))]


def _ask_language_model(
    answerer: Answerer, system_prompt: str | None, chunk: Chunk, on_progress: OnProgress
) -> list[Prediction]:
    prompts = [_prompt_or_problem(answerer, row, system_prompt) for row in chunk]
    answers = iter(answerer.answer([one for one in prompts if isinstance(one, list)], on_progress))
    return [
        _unasked(str(prompt))
        if isinstance(prompt, str) or isinstance(row, BadRow)
        else _as_prediction(answerer, row.messages[-1]["content"], next(answers))
        for row, prompt in zip(chunk, prompts, strict=True)
    ]


def _prompt_or_problem(answerer: Answerer, row: Conversation | BadRow, system_prompt: str | None) -> list[int] | str:
    if isinstance(row, BadRow):
        return row.reason
    try:
        ids = answerer.models.prompt_ids(row.messages, system_prompt, row.tools, row.template_kwargs)
    except RowError as error:
        return str(error)
    if len(ids) > (limit := answerer.max_prompt_length):
        return f"is too long: its prompt has {len(ids):,} tokens, and the model has room for {limit:,}"
    return ids


def _unasked(problem: str) -> Prediction:
    return Prediction(None, problem=f"The row {problem.rstrip('.')}.")


def _as_prediction(answerer: Answerer, text: str, answer: Answer) -> Prediction:
    reasoning = answer.reasoning.strip() or None
    if answer.has_stopped or not answerer.facts.info.has_replies:
        return Prediction(answerer.prediction(text, answer.text), answer.confidence, reasoning)
    problem = f"The reply was cut off after {len(answer.reply_ids):,} tokens."
    is_useless = answerer.facts.info.has_one_right_reply
    return Prediction(None if is_useless else answer.text.strip() or None, None, reasoning, problem)
