"""Scores an encoder run: on the rows that it has validated on, or on others. Its base is a baseline."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.evaluation import EvalExample, Scores
from finetune_engine.data.output.table_files import write_table
from finetune_engine.evaluation.selection import Selection
from finetune_engine.infer.encoder_run import EncoderRun
from finetune_engine.infer.scoring.baselines import TF_IDF, baseline_answers, judge_baselines
from finetune_engine.infer.scoring.findings import Findings
from finetune_engine.infer.scoring.verdict import compare
from finetune_engine.run_data.validation import FOLDS
from finetune_engine.tasks.base import Answer, Scorer
from finetune_engine.util.units import plural


class _Answered(NamedTuple):
    """Each list has an entry for each row."""

    rows: list[int]
    prompts: list[str]
    references: list[str]
    tuned: list[Answer]
    baselines: dict[str, list[Answer]]
    scorer: Scorer


def evaluate_encoder(
    run: EncoderRun, selection: Selection, data: str | None, settings: Mapping[str, object]
) -> Findings:
    """Return the findings, with every row as an example."""
    has_own_rows = data is None and not run.record.held_out()
    answered = _validated(run, selection, settings) if has_own_rows else _asked(run, selection, data, settings)
    scorer = answered.scorer
    tuned, base = dict(enumerate(answered.tuned)), dict(enumerate(answered.baselines[TF_IDF]))
    examples = [
        EvalExample(
            row=answered.rows[index],
            prompt=answered.prompts[index],
            reference=answered.references[index],
            base=base[index].text,
            tuned=answer.text,
            loss=None,
            is_exact=answer.text == answered.references[index],
            is_right=scorer.row_score(index, answer) == 1,
            confidence=answer.confidence,
        )
        for index, answer in sorted(tuned.items(), key=lambda item: scorer.rank(*item))
    ]
    comparison = compare(scorer.metric, scorer.sample(base), scorer.sample(tuned))
    baselines = judge_baselines(scorer, tuned, answered.baselines)
    return Findings(_scores(scorer, base), _scores(scorer, tuned), comparison, examples, [], baselines, TF_IDF)


def _scores(scorer: Scorer, answers: dict[int, Answer]) -> Scores:
    scores = scorer.scores(answers)
    return Scores.model_validate(scores | {"sample_sizes": dict.fromkeys(scores, len(answers))})


def _asked(run: EncoderRun, selection: Selection, data: str | None, settings: Mapping[str, object]) -> _Answered:
    cases = selection.held_out(settings) if data is None else selection.from_file(data, settings)
    split = [case.eval_prompt() for case in cases]
    prompts = [run.renderer.last_message(one.prompt_ids) for one in split]
    references = [run.renderer.reply_text(one.reference_ids, run.stop_ids).strip() for one in split]
    scorer = run.task.scorer(run.facts, cases, references, run.renderer, selection.notices)
    assert scorer
    tuned = run.answer(prompts)
    run.progress("Fitting the baselines", None)
    baselines = baseline_answers(run.facts, run.training_rows(), prompts)
    return _Answered([case.row for case in cases], prompts, references, tuned, baselines, scorer)


def _validated(run: EncoderRun, selection: Selection, settings: Mapping[str, object]) -> _Answered:
    """The baselines are fitted and asked on just the rows that the run's own models were."""
    if settings.keys() - {"task"}:
        raise InputError("Invalid setting", "The run's rows are kept as they were read.", "Add --data, or set nothing.")
    splits = run.validation.splits()
    rows = [row for _, asked in splits for row in asked]
    baselines: dict[str, list[Answer]] = {}
    for done, (trained, asked) in enumerate(splits):
        run.progress("Fitting the baselines", done / len(splits))
        training_rows = [row.prompt for row in trained], [row.reference for row in trained]
        for name, answers in baseline_answers(run.facts, training_rows, [row.prompt for row in asked]).items():
            baselines[name] = baselines.get(name, []) + answers
    chosen = selection.sample(len(rows))
    rows = [rows[index] for index in chosen]
    references = [row.reference for row in rows]
    selection.notices.append(
        f"These scores are from {FOLDS}-fold cross-validation. The run's own head was then fitted to all the rows."
        if len(splits) > 1
        else "These are the rows that fine-tuning left out."
    )
    return _Answered(
        [row.row for row in rows],
        [row.prompt for row in rows],
        references,
        [row.as_answer() for row in rows],
        {name: [answers[index] for index in chosen] for name, answers in baselines.items()},
        run.task.scorer_of(run.facts, references),
    )


def write_wrong_examples(path: Path, examples: list[EvalExample]) -> list[str]:
    """Write the mistakes, and return the notices for the user."""
    columns = ["row", "prompt", "response", "prediction", "confidence"]
    records = [
        dict(zip(columns, (one.row, one.prompt, one.reference, one.tuned, one.confidence), strict=True))
        for one in examples
        if not one.is_right
    ]
    notices = write_table(path, columns, lambda: records)
    return [f"Wrote {plural(len(records), 'mistake')} to {path.name}.", *notices]
