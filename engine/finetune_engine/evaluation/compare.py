"""The `compare` command: ranks runs on the same rows, none of which any of them has trained on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune_engine.contract.comparison import CompareReport, RankedRun, RankingMetric, RunScore, differing_settings
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.example import Example
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data.formats.messages import with_system_prompt
from finetune_engine.data.records import BadRow, Conversation, Document, WarningLog
from finetune_engine.evaluation.selection import Selection
from finetune_engine.infer.encoder_run import EncoderRun, open_result
from finetune_engine.infer.open_run import OpenRun
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.scoring.eval_set import EvalSet
from finetune_engine.infer.scoring.evaluator import Evaluator, SampleSizes
from finetune_engine.infer.scoring.verdict import compare, interval_of_sample
from finetune_engine.run_data.held_out import cases_of
from finetune_engine.run_data.split import sample_indices
from finetune_engine.run_data.trained_rows import TrainedRows
from finetune_engine.tasks.base import EvalCase, Sample
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural

_AS_REPLIES = {"objective": "sft", "reward": None}
"""Whatever the runs' objectives, they are compared on the good replies."""
CommonRow = Conversation | Document


def as_common_row(case: EvalCase, models: OpenRun) -> CommonRow:
    """Return one of a run's cases as text."""
    if case.messages is None:
        return Document(case.row, models.renderer.decode(case.input_ids, skip_special=True), is_last=False)
    own_prompt = ("system", models.spec.system_prompt)
    messages = [message for message in case.messages if (message["role"], message["content"]) != own_prompt]
    return Conversation(case.row, messages, case.tools)


def text_bytes(row: CommonRow) -> int:
    """Return the size of what a model is scored on in this row: its document, or its replies and their calls."""
    if isinstance(row, Document):
        return len(row.text.encode())
    replies = [row.messages[index] for index in row.trained_replies()]
    return sum(len(f"{reply['content']}{reply.get('tool_calls', '')}".encode()) for reply in replies)


def render_for(models: OpenRun, rows: Sequence[CommonRow]) -> list[list[EvalCase]]:
    """Return each row as a run sees it. A row may have several cases, or none if the model cannot take it."""
    system_prompt = models.spec.system_prompt
    own_rows = [
        row if isinstance(row, Document) else replace(row, messages=with_system_prompt(row.messages, system_prompt))
        for row in rows
    ]
    limit = min(models.context_length, models.renderer.length_limit)
    cases: list[list[EvalCase]] = []
    for row, sequences in zip(own_rows, models.renderer.render(own_rows, WarningLog()), strict=True):
        cases.append([])
        if isinstance(sequences, BadRow):
            continue
        if isinstance(row, Conversation) and max(len(sequence.ids) for sequence in sequences) >= limit:
            continue
        for sequence in sequences:
            for start in range(0, len(sequence.ids) - 1, limit - 1):  # Only a document has more than one window.
                window = Example.of_mask(sequence.ids[start : start + limit], sequence.trained[start : start + limit])
                case = EvalCase(
                    row=row.number,
                    input_ids=window.input_ids.tolist(),
                    labels=window.labels.tolist(),
                    messages=row.messages if isinstance(row, Conversation) else None,
                    tools=row.tools if isinstance(row, Conversation) else None,
                    row_hash=0,
                    window_hash=0,
                )
                cases[-1].append(case)
    return cases


def compare_runs(
    folders: Sequence[RunFolder], data: str | None, max_rows: int | None, progress: Progress
) -> CompareReport:
    """Score each run's result on `data`, or else on the runs' held-out rows. One model is loaded at a time."""
    entrants = [open_result(folder, None, progress) for folder in folders]
    if len({entrant.is_trained_on_text for entrant in entrants}) > 1:
        cause = "One was trained on plain text, and another on prompts with replies."
        raise InputError("These runs cannot be compared", cause, "Compare runs of one kind.")
    notices: list[str] = []
    if any(not entrant.spec.objective_info.imitates_replies for entrant in entrants):
        notices.append("This ranks the runs on the good replies alone. `eval` measures a preference or a reward.")
    rows = _untrained_rows(entrants, data, notices)
    rows = [rows[index] for index in sample_indices(len(rows), min(max_rows or len(rows), len(rows)), seed=0)]
    rendered = [render_for(entrant, rows) for entrant in entrants]
    usable = [index for index in range(len(rows)) if all(cases[index] for cases in rendered)]
    if not usable:
        cause = "Every row is too long for one of the models, or does not suit its chat template."
        raise InputError("No row suits all the runs", cause, "Give other rows with --data.")
    if unusable := len(rows) - len(usable):
        notices.append(f"All the scores leave out {plural(unusable, 'row')} that one of the models cannot take.")
    rows = [rows[index] for index in usable]
    rendered = [[cases[index] for index in usable] for cases in rendered]

    metric, scores = _score(entrants, rows, rendered)
    row_count = len(scores[0])
    if row_count < len(rows):
        notices.append(f"The replies to a sample of {row_count:,} of the {len(rows):,} rows are scored, to save time.")
    ranked = rank(metric, scores, folders)
    by_path = {str(entrant.folder.path): entrant for entrant in entrants}
    for run in ranked:
        models = by_path[run.run]
        notices += [f"{models.folder.path.name}: {notice}" for notice in models.notices]
        if run.score is not None:
            saved = RunScore(
                step=models.note.step, metric=metric, score=run.score, interval=run.interval, rows=row_count
            )
            saved.save(models.folder)
    summary = summarise_ranking(ranked, row_count)
    return CompareReport(metric=metric, rows=row_count, runs=ranked, summary=summary, notices=notices)


def _untrained_rows(
    entrants: Sequence[EncoderRun | RunModels], data: str | None, notices: list[str]
) -> list[CommonRow]:
    """Return the distinct rows, of the data or else of all the held-out sets, that no run has trained on."""
    first = entrants[0]
    if data is None:
        pool = [(case, entrant) for entrant in entrants for case in entrant.record.held_out()]
    else:
        prepared = Selection(first, None, notices).read_file(data, _AS_REPLIES)
        pool = [(case, first) for case in cases_of(prepared, prepared.examples)]
    if not first.is_trained_on_text:
        pool = [(case, models) for case, models in pool if case.messages and case.has_good_reply]
    found = [(as_common_row(case, models), case.row_hash, case.window_hash) for case, models in pool]
    trained = TrainedRows()
    for entrant in entrants:
        # A row that an encoder run has validated on has an answer from a model that did not train on it.
        validated = entrant.validation.answered() if isinstance(entrant, EncoderRun) and data is None else []
        found += [(row.as_conversation(), row.row_hash, 0) for row in validated]
        trained += entrant.record.trained_rows().without([row.row_hash for row in validated])
    hashes = np.array([one[1:] for one in found], np.uint64).reshape(-1, 2)
    rows: dict[str, CommonRow] = {}
    left_out = set()
    for (row, _, _), is_trained in zip(found, trained.has(*hashes.T), strict=True):
        content = repr(replace(row, number=0))
        if is_trained:
            left_out.add(content)
        else:
            rows.setdefault(content, row)
    if not rows:
        cause = "One of them has trained on every row." if found else "None of them has held out any rows with replies."
        raise InputError(
            "There are no rows to compare the runs on", cause, "Give rows that are new to all with --data."
        )
    if left_out:
        notices.append(f"All the scores leave out {plural(len(left_out), 'row')} that one of the runs has trained on.")
    return list(rows.values())


def _score(
    entrants: Sequence[EncoderRun | RunModels], rows: list[CommonRow], rendered: list[list[list[EvalCase]]]
) -> tuple[RankingMetric, Sequence[Sample]]:
    """Return the task's metric if the runs share one, or else a loss, with each run's scores of the rows."""
    sets = [
        EvalSet(entrant, entrant.record.task_facts(), [of_row[-1] for of_row in cases])
        for entrant, cases in zip(entrants, rendered, strict=True)
    ]
    metrics = {examples.scorer.metric if examples.scorer else None for examples in sets}
    task_metric = metrics.pop() if len(metrics) == 1 else None
    if task_metric is None and any(isinstance(entrant, EncoderRun) for entrant in entrants):
        raise InputError("These runs cannot be compared", "They do different tasks.", "Compare runs of one task.")
    samples = []
    scores = []
    tokens = []
    answered: list[int] = []
    # The language models come first, since they may have time for only a sample of the rows.
    order = sorted(range(len(entrants)), key=lambda index: isinstance(entrants[index], EncoderRun))
    for entrant, examples, cases in ((entrants[index], sets[index], rendered[index]) for index in order):
        if isinstance(entrant, EncoderRun):
            assert examples.scorer
            answered = answered or examples.sample(len(examples))
            prompts = [entrant.renderer.last_message(examples.prompts[index].prompt_ids) for index in answered]
            samples.append(examples.scorer.sample(dict(zip(answered, entrant.answer_unseen(prompts), strict=True))))
            entrant.unload()
            continue
        with entrant.using(base=False) as model:
            evaluator = Evaluator(entrant, model, examples, entrant.folder.path.name)
            if task_metric and examples.scorer:
                answered = answered or examples.sample(SampleSizes.choose(examples, model, False).task)
                evaluator.answer(answered)
                samples.append(examples.scorer.sample({index: evaluator.result.answers[index] for index in answered}))
            else:
                of_cases = iter(evaluator.score([case.example() for of_row in cases for case in of_row]))
                by_row = [[next(of_cases) for _ in of_row] for of_row in cases]
                scores.append([sum(one.loss for one in of_row) for of_row in by_row])
                tokens.append([sum(len(one.argmax_ids) for one in of_row) for of_row in by_row])
        del model, evaluator
        entrant.unload()
    if task_metric:
        return task_metric, [samples[order.index(index)] for index in range(len(order))]
    # Each row's summed loss is divided by the mean length, so that the mean over the rows is the whole set's score.
    if all(own == tokens[0] for own in tokens):
        return "loss", list(np.array(scores) / np.mean(tokens[0]))
    return "bits_per_byte", list(np.array(scores) / (math.log(2) * np.mean(list(map(text_bytes, rows)))))


def rank(metric: RankingMetric, scores: Sequence[Sample], folders: Sequence[RunFolder]) -> list[RankedRun]:
    """Return the runs from best to worst."""
    is_loss = metric in ("loss", "bits_per_byte")
    means = np.array([sample.mean() for sample in scores])
    order = np.argsort(means if is_loss else -means, kind="stable")  # NaN sorts last.
    settings = differing_settings(folders)
    ranked = []
    for index in order:
        is_finite = bool(np.isfinite(means[index]))
        is_behind = not is_finite or (
            compare("loss" if is_loss else "accuracy", scores[order[0]], scores[index]).verdict == "worse"
        )
        run = RankedRun(
            run=str(folders[index].path),
            score=means[index] if is_finite else None,
            interval=interval_of_sample(scores[index], is_loss) if is_finite else None,
            is_behind=is_behind,
            settings=settings[index],
        )
        ranked.append(run)
    return ranked


def summarise_ranking(ranked: Sequence[RankedRun], rows: int) -> str:
    first, *others = (Path(run.run).name for run in ranked)
    level = [name for name, run in zip(others, ranked[1:], strict=True) if not run.is_behind]
    if not level:
        return f"{first} is the best, by more than the noise of {plural(rows, 'row')}."
    return f"{plural(rows, 'row')} cannot tell {first} from {' or '.join(level)}: the difference may be noise."
