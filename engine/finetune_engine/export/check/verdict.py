"""Decides whether an export does what its run does, and puts that into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t as student_t

from finetune_engine.contract.evaluation import Comparison
from finetune_engine.contract.example import shared_prefix_length
from finetune_engine.contract.export import ExportCheck
from finetune_engine.contract.score_labels import SCORE_LABELS
from finetune_engine.export.check.rows import CheckRows
from finetune_engine.export.check.runner import Runner
from finetune_engine.infer.scoring.verdict import compare
from finetune_engine.tasks.base import Answer
from finetune_engine.util.units import plural

Logprobs = NDArray[np.float64]
"""One model's log-probability of each token of a reply. NaN stands for one that is not known."""

_LEAST_SHARE = 0.9
_LEAST_SHARE_AMID_NOISE = 0.4
"""Where the gap is nothing but the noise of 16-bit arithmetic, a perfect export measures a half."""
_CONFIDENCE = 0.99
_LARGEST_USEFUL_MARGIN = 0.25

_MIN_ROWS_FOR_AGREEMENT = 4
_HEADLINES = {
    "passed": "The export was checked.",
    "differs": "The export differs from the run.",
    "skipped": "The check could not tell whether the export agrees with the run.",
}


class Kept(NamedTuple):
    """How much of what a run has learnt its export has kept.

    It is the slope of the export's change from the base on the run's change: 1 for the run itself, and 0 for the base.
    Noise that has nothing to do with training, such as a quantisation's, widens the margin and leaves the slope alone.
    """

    share: float
    margin: float
    required: float

    @classmethod
    def of(cls, base: Sequence[Logprobs], run: Sequence[Logprobs], export: Sequence[Logprobs]) -> Self | None:
        """Compare the three on the rows that all have scored. Return None if those show no gap to judge by."""
        gaps, changes = [], []
        for of_base, of_run, of_export in zip(base, run, export, strict=False):
            if (is_known := np.isfinite(of_base + of_run + of_export)).any():
                gaps.append((of_run - of_base)[is_known])
                changes.append((of_export - of_base)[is_known])
        count = len(gaps)
        if count < 2 or not (squared_gap := sum(gap @ gap for gap in gaps)):
            return None
        share = sum(gap @ change for gap, change in zip(gaps, changes, strict=True)) / squared_gap
        residuals = [change - share * gap for gap, change in zip(gaps, changes, strict=True)]
        # A reply's tokens are not independent, so the standard error is clustered by row.
        spread = sum((gap @ residual) ** 2 for gap, residual in zip(gaps, residuals, strict=True))
        margin = student_t.ppf(_CONFIDENCE, count - 1) * np.sqrt(spread * count / (count - 1)) / squared_gap
        # Noise in the gap itself lowers the slope, by up to twice the residuals' share of it.
        noise_share = sum(residual @ residual for residual in residuals) / squared_gap
        return cls(float(share), float(margin), max(_LEAST_SHARE_AMID_NOISE, _LEAST_SHARE - 2 * float(noise_share)))

    @property
    def is_too_little(self) -> bool:
        return self.share + self.margin < self.required

    @property
    def is_enough(self) -> bool:
        return self.share - self.margin >= _LEAST_SHARE

    @property
    def is_telling(self) -> bool:
        return self.is_too_little or self.margin <= _LARGEST_USEFUL_MARGIN


@dataclass
class Results:
    """One model's answers to the first rows, and its summed losses on them if those were taken."""

    answers: list[Answer] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    """These are of the export's replies, whichever model this is."""
    prompt_ids: list[list[int]] = field(default_factory=list)
    """Only an export makes its own prompt tokens."""


def unchecked(status: Literal["failed", "skipped"], reason: str) -> ExportCheck:
    summary = f"The export {'failed its check' if status == 'failed' else 'was not checked'}. {reason}"
    return ExportCheck(status=status, summary=summary)


def judge(runner: Runner, rows: CheckRows, of_export: Results, of_run: Results, kept: Kept | None) -> ExportCheck:
    """Compare the two on the rows that both have answered."""
    count = len(of_run.answers)
    different_prompts = [index for index in range(count) if of_export.prompt_ids[index] != rows.prompt_ids[index]]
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
    kept_share = kept.share if kept and kept.is_telling else None
    if kept_share is None:
        findings.append("These rows do not show how much it has of the run's change from its base.")
    else:
        findings.append(f"It has {max(0, kept_share):.0%} of the run's change from its base.")

    problems = []
    if different_prompts:
        first = different_prompts[0]
        row = rows.examples.cases[first].row
        difference = _first_difference(rows, rows.prompt_ids[first], of_export.prompt_ids[first])
        problems.append(f"{plural(len(different_prompts), 'prompt')} got other tokens: in row {row}, {difference}.")
    shortfalls = {
        "Part of what was learnt is lost.": kept and kept.is_too_little,
        "The score is worse by more than the noise.": comparison and comparison.verdict == "worse",
        "Rounding alone seldom changes every reply.": not same_replies and count >= _MIN_ROWS_FOR_AGREEMENT,
    }
    problems += [sentence for sentence, is_found in shortfalls.items() if is_found]
    if runner.is_quantised and any(shortfalls.values()):
        problems.append("A larger quantisation keeps more.")
    status: Literal["passed", "differs", "skipped"] = "differs" if problems else "passed" if same_replies else "skipped"
    return ExportCheck(
        status=status,
        summary=" ".join([_HEADLINES[status], *findings, *problems]),
        rows=count,
        same_prompts=count - len(different_prompts),
        same_replies=same_replies,
        metric=comparison.metric if comparison else None,
        run_score=comparison.base if comparison else None,
        export_score=comparison.tuned if comparison else None,
        kept=kept_share,
    )


def _compare_scores(rows: CheckRows, of_run: Results, of_export: Results) -> Comparison | None:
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
    mean_tokens = np.mean([case.example().trained_tokens for case in rows.examples.cases[:count]])
    scores = np.array([one.losses[:count] for one in both]) / mean_tokens
    return compare("loss", *scores) if np.isfinite(scores).all() else None


def _first_difference(rows: CheckRows, trained: list[int], exported: list[int]) -> str:
    start = shared_prefix_length(np.array(trained), np.array(exported))
    own, other = (rows.models.renderer.decode(ids[start : start + 4]) for ids in (trained, exported))
    return f"{other!r} stands where training had {own!r}"
