"""The paired test that says whether the tuned model is better than its base."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest, ttest_1samp

from finetune_engine.contract.evaluation import Comparison, Metric, Verdict
from finetune_engine.util.statistics import Z_95

_SIGNIFICANCE = 0.05
_MIN_ROWS = 6
"""With fewer, even a win on every row is not significant in a sign test."""
_DETECTABLE_DIFFERENCE = 0.1
"""Two models are about the same only if the 95% interval of their difference reaches at most this far each way."""
_NEGLIGIBLE_LOSS_CHANGE = 0.02


def compare(metric: Metric, base: NDArray[np.float64], tuned: NDArray[np.float64]) -> Comparison:
    """Compare two models' scores on the same rows, both [rows]. The means of those are the two models' scores.

    Right-or-wrong scores get McNemar's exact test, and others a paired t-test. A loss is compared as a share of the
    base model's.
    """
    rows = len(base)
    is_loss = metric == "loss"
    gains = (base - tuned) / max(base.mean(), 1e-9) if is_loss else tuned - base
    changed = int(np.count_nonzero(gains))
    if not changed or rows < _MIN_ROWS:
        p_value = 1.0
    elif not is_loss and np.isin([base, tuned], (0, 1)).all():
        p_value = binomtest(int((gains > 0).sum()), changed).pvalue
    else:
        p_value = ttest_1samp(gains, 0).pvalue if np.ptp(gains) > 1e-12 else 0.0

    is_significant = p_value < _SIGNIFICANCE
    verdict: Verdict = "same"
    if is_significant and not (is_loss and abs(gains.mean()) <= _NEGLIGIBLE_LOSS_CHANGE):
        verdict = "better" if gains.mean() > 0 else "worse"
    # One more differing row is allowed for, since a few rows that all agree say little of the next.
    variance = gains.var() + (0 if is_loss else 1 / rows)
    is_imprecise = rows < _MIN_ROWS or Z_95 * np.sqrt(variance / rows) > _DETECTABLE_DIFFERENCE
    return Comparison(
        metric=metric,
        rows=rows,
        base=base.mean(),
        tuned=tuned.mean(),
        p_value=p_value,
        verdict=verdict,
        too_few_rows=bool(is_imprecise and not is_significant),
    )
