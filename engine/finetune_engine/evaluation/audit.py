"""The `audit` command: the rows of a run's data that are likeliest to be wrong, each with the model's suggestion.

A model learns a right reply from the other rows as well, but a wrong one only by memorising it, late. So a wrong reply
has a low margin for most of the run: this is the area under the margin of Pleiss et al. (2020). An encoder run has
cross-validated its rows instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.inference import CUT_OFF_MARK, AuditReport, Correction, CorrectionReport, Suspect
from finetune_engine.contract.run_folder import ModelMetadata, RunFolder
from finetune_engine.contract.tasks import TASKS
from finetune_engine.data.output.corrections import write_corrected
from finetune_engine.data.output.table_files import new_table_path, write_table
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.infer.answers import Answerer
from finetune_engine.infer.encoder_run import EncoderRun, open_result
from finetune_engine.infer.run_models import RunModels
from finetune_engine.run_data.held_out import cases_of
from finetune_engine.run_data.training_record import LOSS_DTYPE, TrainingRecord
from finetune_engine.tasks.base import EvalCase, TaskFacts
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import ceil_div, plural

_MIN_SUSPECTS = 20
_MAX_LABELLED_SUSPECTS = 1000
_MAX_ANSWERED_SUSPECTS = 50
"""Writing a whole reply takes far longer than choosing a label."""
_MAX_SUGGESTED_TOKENS = 256
_COLUMNS = ("file", "row", "score", "prompt", "reference", "suggested")
_LOSSES_PER_BASELINE = 128
_MIN_LOSS = 1e-4

Scores = NDArray[np.float64]


def audit(folder: RunFolder, count: int | None, out: str | None, progress: Progress) -> AuditReport:
    """Return the `count` likeliest rows, or by default a tenth of the data. With `out`, also write them as a table."""
    path = None if out is None else new_table_path(out)
    models = open_result(folder, None, progress)
    notices: list[str] = []
    rows, suspects = (
        _cross_validated(models, count) if isinstance(models, EncoderRun) else _hard_to_learn(models, count, notices)
    )
    facts = models.record.task_facts()
    suspects.sort(key=lambda suspect: -suspect.score)
    if path:
        columns = list(_COLUMNS if any(suspect.file for suspect in suspects) else _COLUMNS[1:])
        notices.append(f"Wrote {plural(len(suspects), 'row')} to {path.name}.")
        notices += write_table(path, columns, lambda: (suspect.model_dump() for suspect in suspects))
    labels = sorted(facts.labels) if facts.info.has_labels else []
    return AuditReport(task=facts.task, rows=rows, suspects=suspects, labels=labels, notices=notices + models.notices)


def _usual_count(rows: int, limit: int) -> int:
    return min(max(_MIN_SUSPECTS, ceil_div(rows, 10)), limit)


def _cross_validated(run: EncoderRun, count: int | None) -> tuple[int, list[Suspect]]:
    """Return the number of rows, and those whose reply a head that was fitted without them finds least likely."""
    rows = {(row.table, row.row): row for row in run.validation.rows}.values()  # `data_weights` repeats some.
    worst = sorted(rows, key=lambda row: -row.suspicion)[: count or _usual_count(len(rows), _MAX_LABELLED_SUSPECTS)]
    return len(rows), [Suspect(score=row.suspicion, **row.model_dump()) for row in worst]


def _hard_to_learn(models: RunModels, count: int | None, notices: list[str]) -> tuple[int, list[Suspect]]:
    """Return the number of rows, and those that a language model has learnt last."""
    if models.is_trained_on_text:
        raise InputError("Plain text cannot be audited", "It has no replies to be wrong.", "Audit a run with replies.")
    if not models.spec.objective_info.imitates_replies:
        cause = f"A {models.spec.objective_info.title} run does not learn its rows' replies one by one."
        raise InputError(
            "Only an SFT run can be audited", cause, "Train on this data with objective=sft, and audit that."
        )
    facts = models.record.task_facts()
    examples, scores = _score_rows(models, notices)
    limit = _MAX_LABELLED_SUSPECTS if facts.info.has_labels else _MAX_ANSWERED_SUSPECTS
    count = count or _usual_count(len(examples), limit)
    chosen = np.sort(np.argsort(-scores, kind="stable")[:count])  # The data is read again in its own order.

    cases = cases_of(models.record.data.source, examples.select(chosen))
    references = [models.renderer.reply_text(one.eval_prompt().reference_ids, models.stop_ids).strip() for one in cases]
    suggestions = _suggest(models, facts, cases, references)
    tables = examples.of_sequences("table")
    table_names = examples.store.summary.table_names
    return len(examples), [
        Suspect(
            row=case.row,
            table=tables[index],
            file=table_names[tables[index]] if len(table_names) > 1 else None,
            score=round(scores[index], 4),
            prompt=models.renderer.last_message(case.eval_prompt().prompt_ids),
            reference=reference,
            suggested=suggested,
        )
        for index, case, reference, suggested in zip(chosen, cases, references, suggestions, strict=True)
    ]


def correct(folder: RunFolder, corrections: Sequence[Correction], out: str, progress: Progress) -> CorrectionReport:
    """Write the run's data to a new file with these corrections. The data must be as it was, or rows would shift."""
    path = new_table_path(out)
    record = TrainingRecord(folder, ModelMetadata.read(folder.require_model()), progress)
    return write_corrected(record.data.source, corrections, path)


def _score_rows(models: RunModels, notices: list[str]) -> tuple[Examples, Scores]:
    """Return each row's most suspect example, in the data's order, and its score. Shape [rows]."""
    data, losses = models.record.data, models.record.losses()
    of_training = losses[losses["is_held_out"] == 0]
    of_held_out = losses[(losses["is_held_out"] == 1) & (losses["step"] > 0)]
    held_out = data.held_out.select(np.full(len(data.held_out), models.spec.eval_data is None))
    if not len(of_training):
        notices.append("This run kept no losses from its training, so rows that it has memorised will be missed.")
        of_training, of_held_out = (_losses_now(models, part) for part in (data.train, held_out))
    has_one_right_reply = TASKS[data.task].has_one_right_reply
    scores = suspicion(of_training, data.train, has_one_right_reply)
    if len(held_out):
        scores = np.append(scores, on_the_scale_of(scores, suspicion(of_held_out, held_out, has_one_right_reply)))

    examples = replace(data.train, index=np.concatenate([data.train.index, held_out.index]))
    row_keys = examples.store.row_keys()[examples.index["sequence"]]
    has_reply = ~examples.of_sequences("is_text")
    worst_first = np.argsort(-scores, kind="stable")
    worst_first = worst_first[(has_reply & ~np.isnan(scores))[worst_first]]
    one_per_row = worst_first[np.unique(row_keys[worst_first], return_index=True)[1]]
    if unseen := len(np.unique(row_keys[has_reply])) - len(one_per_row):
        notices.append(f"The run never reached {plural(unseen, 'row')}, so it cannot rank them.")
    return examples.select(one_per_row), scores[one_per_row]


def _losses_now(models: RunModels, examples: Examples) -> np.typing.NDArray[np.void]:
    """Return the tuned model's loss on each example, as the records that training would have kept."""
    with models.using(base=False) as model:
        tokenized = examples.take(range(len(examples)))
        scores = models.score(model, tokenized, partial(models.progress, "Scoring the rows"))
    return np.array([(1, index, False, one.loss) for index, one in enumerate(scores)], LOSS_DTYPE)


def _suggest(models: RunModels, facts: TaskFacts, cases: Sequence[EvalCase], references: Sequence[str]) -> list[str]:
    prompts = [case.eval_prompt().prompt_ids for case in cases]
    on_progress = partial(models.progress, "Asking the model for its suggestions")
    with models.using(base=False) as model:
        answerer = Answerer(models, model, facts)
        if facts.info.has_labels:  # By now the model may have memorised a wrong label.
            return answerer.as_other_labels(prompts, references, on_progress)
        if answerer.is_held:
            answers = answerer.as_json(prompts, facts.reply_limit, on_progress)
        else:
            answers = answerer.as_text(prompts, min(facts.reply_limit, _MAX_SUGGESTED_TOKENS), on_progress)
    return [answer.text.strip() + ("" if answer.has_stopped else CUT_OFF_MARK) for answer in answers]


def suspicion(losses: NDArray[np.void], examples: Examples, has_one_right_reply: bool) -> Scores:
    """Return each example's score, or NaN if it has no loss. Shape [examples].

    `losses` are `LOSS_DTYPE` records in the order of their steps. Each is set against the median of those around it.
    It counts for less while that median is high, since a model that finds every example hard says little of any.
    """
    if not len(losses):
        return np.full(len(examples), np.nan)
    values = np.maximum(losses["loss"].astype(np.float64), _MIN_LOSS)
    if not has_one_right_reply:
        values /= examples.index["trained"][losses["example"]]
    weights = 1 / (1 + _local_medians(values))
    if has_one_right_reply:  # The negative margin is the log of the odds against the whole reply.
        values += np.log(-np.expm1(-values))
    sums, total_weights = (
        np.bincount(losses["example"], terms, len(examples))
        for terms in (weights * (values - _local_medians(values)), weights)
    )
    return sums / np.where(total_weights, total_weights, np.nan)


def _local_medians(values: Scores) -> Scores:
    """Return, for each value, the median of the stretch of values that it lies in."""
    parts = np.array_split(values, max(1, len(values) // _LOSSES_PER_BASELINE))
    return np.repeat(list(map(np.median, parts)), list(map(len, parts)))


def on_the_scale_of(reference: Scores, scores: Scores) -> Scores:
    """Return each score as the value of `reference` at the same quantile.

    Held-out examples are never memorised, so their scores spread wider, although they are wrong just as often.
    """
    is_known = ~np.isnan(scores)
    quantiles = (scores[is_known].argsort().argsort() + 0.5) / is_known.sum()
    rescaled = scores.copy()
    rescaled[is_known] = np.nanquantile(reference, quantiles)
    return rescaled
