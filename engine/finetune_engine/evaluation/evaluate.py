"""The `eval` command: a run's tuned model against its base, on examples that it was not trained on."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from finetune_engine.contract.comparison import RunScore
from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.evaluation import Baseline, Comparison, EvalReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.tasks import CHAT
from finetune_engine.data.output.table_files import COLUMNS, as_cells, is_one_exchange, new_table_path, write_table
from finetune_engine.evaluation.encoders import evaluate_encoder, write_wrong_examples
from finetune_engine.evaluation.selection import Selection
from finetune_engine.infer.calibration import calibrate
from finetune_engine.infer.encoder_run import EncoderRun, open_result
from finetune_engine.infer.open_run import OpenRun
from finetune_engine.infer.run_models import WITHOUT_TRAINING_DATA, RunModels, usage_spec
from finetune_engine.infer.scoring.baselines import baseline_answers, judge_baselines
from finetune_engine.infer.scoring.eval_set import EvalSet
from finetune_engine.infer.scoring.evaluator import Evaluator, ModelResult, SampleSizes
from finetune_engine.infer.scoring.findings import Findings, listed_example
from finetune_engine.infer.scoring.verdict import compare, summarise_evaluation
from finetune_engine.model.card import write_card
from finetune_engine.tasks.base import Answer
from finetune_engine.train.objectives.base import objective_class
from finetune_engine.util.disk import replace_text
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural

MAX_LISTED_EXAMPLES = 200
_DECISIVE_P_VALUE = 0.001
"""The base classifier answers only a sample of a large set, if the sample's verdict is this clear."""
_MIN_EXACT_MATCH = 0.2
"""Exact match decides the verdict on free text only if one of the models reaches it. Otherwise the loss does."""


def evaluate(
    folder: RunFolder,
    data: str | None,
    max_rows: int | None,
    checkpoint: str | None,
    progress: Progress,
    mistakes: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> EvalReport:
    """Evaluate on `data`, or else on the held-out examples. A result's report is saved, also in its model card."""
    settings = settings or {}
    usage = usage_spec(settings)
    mistakes_path = None if mistakes is None else new_table_path(mistakes)
    models = open_result(folder, checkpoint, progress, WITHOUT_TRAINING_DATA, usage.task)
    selection = Selection(models, max_rows, [])
    if isinstance(models, EncoderRun):
        found = evaluate_encoder(models, selection, data, settings)
        rows, notices = len(found.examples), [*selection.notices, *models.take_notices()]
        report = _report(models, found, data, models.facts.task, rows, rows, notices)
        report.notices += write_wrong_examples(mistakes_path, found.examples) if mistakes_path else []
        return report
    if mistakes_path and models.is_trained_on_text:
        raise InputError("Plain text has no mistakes", "It has no replies to get wrong.", "Leave out --mistakes.")
    if (mistakes_path or not usage.task_info.has_free_replies) and not models.spec.objective_info.imitates_replies:
        cause = (
            f"A {models.spec.objective_info.title} run is scored by its objective, and has no right answers to list."
        )
        raise InputError("That is only for SFT", cause, "Leave out --mistakes and task.")
    cases = selection.held_out(settings) if data is None else selection.from_file(data, settings)
    if not models.spec.objective_info.imitates_replies:
        found = objective_class(models.spec).compare_with_base(models, selection.task_facts(None), cases)
        notices = [*selection.notices, *models.notices]
        return _report(models, found, data, CHAT.name, len(cases), len(found.examples), notices)
    examples = EvalSet(models, selection.task_facts(usage.task), cases)

    tuned, sizes = _run_tuned(models, examples, answers_every_row=mistakes_path is not None)
    worst_first = _worst_first(tuned)
    if models.spec.method == "full":
        models.unload()  # The base is a second copy of the model, and the two might not fit together.
    found = _compare_with_base(models, tuned, sizes, worst_first[:MAX_LISTED_EXAMPLES])
    found = found._replace(baselines=_baselines(models, tuned, examples.sample(sizes.task)))

    notices = [*selection.notices, *examples.notices, *models.notices]
    if examples.scorer and sizes.task < len(examples):
        notices.append(
            f"The task is scored on {sizes.task:,} examples, to save time. `eval --mistakes` scores all of them."
        )
    answers = tuned.answers
    report = _report(models, found, data, examples.facts.task, len(examples), len(answers), notices)
    if mistakes_path:
        wrong = {index: answers[index] for index in worst_first if examples.row_score(index, answers[index]) < 1}
        report.notices += write_mistakes(mistakes_path, examples, wrong, models.spec.system_prompt)
    return report


def _report(
    models: OpenRun, found: Findings, data: str | None, task: str, rows: int, generated_rows: int, notices: list[str]
) -> EvalReport:
    """Return the report of these findings, and save it if it is of the run's result."""
    verdict = summarise_evaluation(found.base, found.tuned, found.comparison, found.baselines, found.base_name)
    report = EvalReport(
        step=models.note.step,
        data=data,
        task=task,
        rows=rows,
        generated_rows=generated_rows,
        base_name=found.base_name or "Base",
        base=found.base,
        baselines=list(found.baselines),
        tuned=found.tuned,
        comparison=found.comparison,
        examples=found.examples[:MAX_LISTED_EXAMPLES],
        notices=notices,
        summary=" ".join([verdict, *found.remarks] if found.comparison else found.remarks or [verdict]),
    )
    if models.is_result:
        _save(models.folder, report)
    return report


def _save(folder: RunFolder, report: EvalReport) -> None:
    """Keep the report of a run's result, also in its model card and as its score."""
    with contextlib.suppress(OSError):  # A run on read-only storage can be evaluated all the same.
        replace_text(folder.eval_file, report.model_dump_json())
        write_card(folder, folder.model_dir, "result")
    if report.comparison:
        tuned, metric = report.tuned, report.comparison.metric
        score, rows = getattr(tuned, metric), tuned.sample_sizes[metric]
        interval = report.comparison.interval_of(tuned)
        RunScore(step=report.step, metric=metric, score=score, interval=interval, rows=rows).save(folder)


def _run_tuned(models: RunModels, examples: EvalSet, answers_every_row: bool) -> tuple[ModelResult, SampleSizes]:
    """Evaluate the tuned model. Also return the sample sizes, which hold for the base too."""
    with models.using(base=False) as model:
        sizes = SampleSizes.choose(examples, model, answers_every_row)
        evaluator = Evaluator(models, model, examples, "the tuned model")
        if examples.facts.info.has_labels:
            calibrate(evaluator.answerer, models.progress)
        evaluator.measure(sizes)
        result = evaluator.result
        least_exact = sorted(result.exact, key=lambda index: (result.exact[index], -(result.loss(index) or 0)))
        evaluator.answer([*examples.sample(sizes.task), *least_exact[:MAX_LISTED_EXAMPLES]])
    return result, sizes


def _baselines(models: RunModels, tuned: ModelResult, scored: list[int]) -> list[Baseline]:
    examples = tuned.examples
    if not (examples.scorer and examples.facts.info.has_one_right_reply):
        return []
    training_rows = None
    if examples.facts.info.suits_encoders:
        models.progress("Fitting the baselines", None)
        try:
            training_rows = models.training_rows()
        except FinetuneError:
            examples.notices.append("The training data is gone or has changed, so TF-IDF is not scored.")
    answers = baseline_answers(examples.facts, training_rows, [examples.texts[index] for index in scored])
    return judge_baselines(examples.scorer, {index: tuned.answers[index] for index in scored}, answers)


def _worst_first(result: ModelResult) -> list[int]:
    def rank(index: int) -> tuple[float, float]:
        """A classifier's worst mistakes are its most confident, and another model's have the highest loss."""
        answer = result.answers[index]
        if result.examples.scorer and answer.confidence is not None:
            return result.examples.scorer.rank(index, answer)
        return result.examples.row_score(index, answer), -(result.loss(index) or 0)

    return sorted(sorted(result.answers), key=rank)


def _compare_with_base(models: RunModels, tuned: ModelResult, sizes: SampleSizes, listed: list[int]) -> Findings:
    """Evaluate the base, and set it against the tuned model. The findings show the `listed` examples."""
    examples = tuned.examples
    with models.using(base=True) as model:
        evaluator = Evaluator(models, model, examples, "the base model", is_base=True)
        evaluator.measure(sizes)
        base = evaluator.result
        for size in (min(sizes.teacher_forced, sizes.task), sizes.task):
            scored = examples.sample(size)
            evaluator.answer([*scored, *listed])
            comparison = _compare(examples, scored, base, tuned)
            if comparison is None or comparison.p_value < _DECISIVE_P_VALUE:
                break
    shown = []
    for index in listed:
        case, answer = examples.asked[index], tuned.answers[index]
        is_right = examples.row_score(index, answer) == 1 if examples.scorer else None
        shown.append(listed_example(models, case, base.answers[index], answer, is_right, tuned.loss(index)))
    return Findings(base.scores(sizes, scored), tuned.scores(sizes, examples.sample(sizes.task)), comparison, shown, [])


def _compare(examples: EvalSet, scored: list[int], base: ModelResult, tuned: ModelResult) -> Comparison | None:
    """Test the task's main score, row against row. Return None if that is the loss, and one is not finite."""
    results = (base, tuned)
    if scorer := examples.scorer:
        return compare(
            scorer.metric, *(scorer.sample({index: one.answers[index] for index in scored}) for one in results)
        )
    exact = np.array([list(one.exact.values()) for one in results], np.float64)
    if exact.size and exact.mean(axis=1).max() >= _MIN_EXACT_MATCH:
        return compare("exact_match", *exact)
    # Each row's summed loss is divided by the mean length, so that the mean over the rows is the loss per token.
    mean_tokens = np.mean([len(one.argmax_ids) for one in tuned.teacher_forced.values()])
    losses = np.array([[row.loss for row in one.teacher_forced.values()] for one in results]) / mean_tokens
    return compare("loss", *losses) if np.isfinite(losses).all() else None


def write_mistakes(
    path: Path, examples: EvalSet, mistakes: Mapping[int, Answer], system_prompt: str | None
) -> list[str]:
    """Write the mistakes, which are by example index, in their order. Return the notices for the user."""
    cases = [examples.asked[index] for index in mistakes]
    as_pairs = all(is_one_exchange(case.messages or [], case.tools) for case in cases)
    records: list[dict[str, object]] = []
    for case, answer in zip(cases, mistakes.values(), strict=True):
        # Training adds the run's system prompt again.
        messages = [one for one in case.messages or [] if (one["role"], one["content"]) != ("system", system_prompt)]
        record: dict[str, object] = {"row": case.row}
        record |= as_cells(messages, case.tools, as_pairs, path.suffix)
        record["prediction"] = answer.text.strip()
        if answer.confidence is not None:
            record["confidence"] = answer.confidence
        records.append(record)
    used = {column for record in records for column in record} or {"row", "prompt", "response", "prediction"}
    order = ("row", *COLUMNS, "prediction", "confidence")
    notices = write_table(path, [column for column in order if column in used], lambda: records)
    return [f"Wrote {plural(len(records), 'mistake')} to {path.name}.", *notices]
