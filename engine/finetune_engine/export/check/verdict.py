"""Decides whether an export does what its run does, and puts that into words."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.evaluation import SCORE_LABELS, Comparison
from finetune_engine.contract.export import ExportCheck
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.export.check.rows import CheckRows
from finetune_engine.export.check.runner import Runner
from finetune_engine.infer.answers import Answer
from finetune_engine.infer.scoring.verdict import compare
from finetune_engine.model.prefixes import shared_prefix_length
from finetune_engine.util.units import plural

_MIN_ROWS_FOR_AGREEMENT = 4


@dataclass
class Answers:
    """One model's answers to the first rows, and its summed losses on them if those were taken."""

    answers: list[Answer] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def unchecked(status: Literal["failed", "skipped"], reason: str) -> ExportCheck:
    summary = f"The export {'failed its check' if status == 'failed' else 'was not checked'}. {reason}"
    return ExportCheck(
        status=status,
        summary=summary,
        rows=0,
        same_prompts=0,
        same_replies=0,
        metric=None,
        run_score=None,
        export_score=None,
    )


def judge(
    runner: Runner, rows: CheckRows, prompts: list[list[int]], of_export: Answers, of_run: Answers
) -> ExportCheck:
    """Compare the two on the rows that both have answered."""
    count = len(of_run.answers)
    different_prompts = [index for index in range(count) if prompts[index] != rows.prompt_ids[index]]
    same_replies = sum(
        (one.text, one.has_stopped) == (other.text, other.has_stopped)
        for one, other in zip(of_run.answers, of_export.answers, strict=False)
    )
    comparison = _compare_scores(rows, of_run, of_export)
    kind = "held-out" if rows.are_held_out else "training"
    findings = [f"In {runner.name}, on {plural(count, f'{kind} row')}, {same_replies:,} got the run's own reply."]
    if comparison:
        name, style = SCORE_LABELS[comparison.metric]
        findings.append(f"{name}: {comparison.tuned:{style}}, against the run's {comparison.base:{style}}.")

    problems = []
    if different_prompts:
        first = different_prompts[0]
        row = rows.examples.cases[first].row
        difference = _first_difference(rows, rows.prompt_ids[first], prompts[first])
        problems.append(f"{plural(len(different_prompts), 'prompt')} got other tokens: in row {row}, {difference}.")
    if comparison and comparison.verdict == "worse":
        advice = " A larger quantisation keeps more." if runner.is_quantised else ""
        problems.append(f"That is worse by more than the noise.{advice}")
    elif not (comparison or runner.is_quantised or same_replies) and count >= _MIN_ROWS_FOR_AGREEMENT:
        problems.append("Rounding alone seldom changes every reply.")
    headline = "The export differs from the run." if problems else "The export was checked."
    return ExportCheck(
        status="differs" if problems else "passed",
        summary=" ".join([headline, *findings, *problems]),
        rows=count,
        same_prompts=count - len(different_prompts),
        same_replies=same_replies,
        metric=comparison.metric if comparison else None,
        run_score=comparison.base if comparison else None,
        export_score=comparison.tuned if comparison else None,
    )


def _compare_scores(rows: CheckRows, of_run: Answers, of_export: Answers) -> Comparison | None:
    """Test the task's score, or else the loss, with the run in the place of the base."""
    count = len(of_run.answers)
    both = (of_run, of_export)
    scores: NDArray[np.float64]
    if scorer := rows.examples.scorer:
        scores = np.array(
            [[scorer.row_score(index, one.answers[index]) for index in range(count)] for one in both], float
        )
        return compare(scorer.metric, *scores)
    if not of_run.losses:
        return None
    mean_tokens = np.mean(
        [np.count_nonzero(np.array(case.labels) != IGNORE_INDEX) for case in rows.examples.cases[:count]]
    )
    scores = np.array([one.losses[:count] for one in both]) / mean_tokens
    return compare("loss", *scores) if np.isfinite(scores).all() else None


def _first_difference(rows: CheckRows, trained: list[int], exported: list[int]) -> str:
    start = shared_prefix_length(np.array(trained), np.array(exported))
    own, other = (rows.models.renderer.decode(ids[start : start + 4]) for ids in (trained, exported))
    return f"{other!r} stands where training had {own!r}"
