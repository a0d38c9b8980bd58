"""Says whether the tuned model is better than its base, how sure its score is, and puts that into words."""

from collections.abc import Sequence

import numpy as np

from finetune_engine.contract.evaluation import Baseline, Comparison, Metric, Scores, Verdict
from finetune_engine.contract.score_labels import SCORE_LABELS
from finetune_engine.tasks.base import Pooled, Sample
from finetune_engine.util.statistics import (
    MIN_PAIRED_ROWS,
    NEGLIGIBLE_LOSS_CHANGE,
    SIGNIFICANCE,
    Z_95,
    bootstrap_interval,
    interval_of,
    paired_p_value,
)
from finetune_engine.util.units import plural

_DETECTABLE_DIFFERENCE = 0.1
"""Two models are about the same only if the 95% interval of their difference reaches at most this far each way."""
_FORGETTING = 0.15
"""A larger relative rise in the loss on general text is reported as forgetting."""
_MIN_STOP_RATE = 0.8
_FINDINGS = {
    "better": "The tuned model is better than",
    "worse": "The tuned model is worse than",
    "same": "The tuned model is about the same as",
}


def compare(metric: Metric, base: Sample, tuned: Sample) -> Comparison:
    """Compare two models' scores on the same rows. A loss is compared as a share of the base model's."""
    if isinstance(base, Pooled) or isinstance(tuned, Pooled):
        assert isinstance(base, Pooled)
        assert isinstance(tuned, Pooled)
        return _compare_by_bootstrap(metric, base, tuned)
    rows = len(base)
    is_loss = metric == "loss"
    gains = (base - tuned) / max(base.mean(), 1e-9) if is_loss else tuned - base
    p_value = paired_p_value(base, tuned)
    is_significant = p_value < SIGNIFICANCE
    verdict: Verdict = "same"
    if is_significant and not (is_loss and abs(gains.mean()) <= NEGLIGIBLE_LOSS_CHANGE):
        verdict = "better" if gains.mean() > 0 else "worse"
    # One more differing row is allowed for, since a few rows that all agree say little of the next.
    variance = gains.var() + (0 if is_loss else 1 / rows)
    is_imprecise = rows < MIN_PAIRED_ROWS or Z_95 * np.sqrt(variance / rows) > _DETECTABLE_DIFFERENCE
    return Comparison(
        metric=metric,
        rows=rows,
        base=base.mean(),
        tuned=tuned.mean(),
        interval=None if metric in ("loss", "reward") else interval_of(tuned, is_loss=False),
        p_value=p_value,
        verdict=verdict,
        too_few_rows=bool(is_imprecise and not is_significant),
    )


def _compare_by_bootstrap(metric: Metric, base: Pooled, tuned: Pooled) -> Comparison:
    (low, high), p_value = bootstrap_interval(lambda rows: tuned.mean(rows) - base.mean(rows), len(base))
    is_significant = p_value < SIGNIFICANCE
    is_imprecise = len(base) < MIN_PAIRED_ROWS or (high - low) / 2 > _DETECTABLE_DIFFERENCE
    return Comparison(
        metric=metric,
        rows=len(base),
        base=base.mean(),
        tuned=tuned.mean(),
        interval=interval_of_sample(tuned),
        p_value=p_value,
        verdict=("better" if high + low > 0 else "worse") if is_significant else "same",
        too_few_rows=is_imprecise and not is_significant,
    )


def interval_of_sample(sample: Sample, is_loss: bool = False) -> tuple[float, float] | None:
    """Return the 95% interval of a score."""
    return (
        bootstrap_interval(sample.mean, len(sample))[0] if isinstance(sample, Pooled) else interval_of(sample, is_loss)
    )


def summarise_evaluation(
    base: Scores,
    tuned: Scores,
    comparison: Comparison | None,
    baselines: Sequence[Baseline] = (),
    base_name: str | None = None,
) -> str:
    """Say whether the tuning helped, by the task's main score, and what it has cost."""
    if comparison is None:
        return "A loss is not finite, so the models cannot be compared."
    finding = (
        "There are too few rows to tell the tuned model from"
        if comparison.too_few_rows
        else _FINDINGS[comparison.verdict]
    )
    sentences = [f"{finding} {base_name or 'its base'}.", _evidence(tuned, comparison)]
    if rival := max((one for one in baselines if one.is_as_good), key=lambda one: one.score, default=None):
        score = format(rival.score, SCORE_LABELS[comparison.metric][1])
        sentences.append(f"A baseline is as good, for all that these rows show: {rival.name} scores {score}.")
    return " ".join([*sentences, *_caveats(base, tuned)])


def _evidence(tuned: Scores, comparison: Comparison) -> str:
    label, number_format = SCORE_LABELS[comparison.metric]
    score = format(getattr(tuned, comparison.metric), number_format)
    if interval := comparison.interval_of(tuned):
        score += f" ({interval[0]:{number_format}} to {interval[1]:{number_format}})"
    rows = tuned.sample_sizes[comparison.metric]
    base_rows = "" if comparison.rows == rows else f" on {comparison.rows:,} of them"
    return f"{label}: {score} on {plural(rows, 'example')}, against {comparison.base:{number_format}}{base_rows}."


def _caveats(base: Scores, tuned: Scores) -> list[str]:
    caveats = []
    if tuned.stop_rate is not None and tuned.stop_rate < _MIN_STOP_RATE:
        caveats.append(f"Only {tuned.stop_rate:.0%} of its replies stop in time.")
    if tuned.invented_labels:
        caveats.append(f"In an export, {tuned.invented_labels:.0%} of its replies would not be labels.")
    if base.general_loss and tuned.general_loss is None:
        caveats.append("Its loss on general text is not finite.")
    elif base.general_loss and tuned.general_loss and tuned.general_loss > base.general_loss * (1 + _FORGETTING):
        caveats.append(f"Its loss on general text rose by {tuned.general_loss / base.general_loss - 1:.0%}.")
    return caveats
