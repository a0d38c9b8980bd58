"""The paired test of two models, and the confidence interval of a score, for training, `eval` and `compare`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z_95 = 1.96
"""A normal variable lies within this many standard deviations of its mean 95% of the time."""
SIGNIFICANCE = 0.05
MIN_PAIRED_ROWS = 6
"""With fewer, even a win on every row is not significant in a sign test."""
NEGLIGIBLE_LOSS_CHANGE = 0.02
"""A loss that changes by no more than this share counts as the same, however sure the change is."""
_RESAMPLES = 500


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """Return the two-sided p-value of a difference between two models' scores, both [rows].

    Right-or-wrong scores get McNemar's exact test, and others a paired t-test.
    """
    differences = np.subtract(second, first, dtype=np.float64)
    changed = int(np.count_nonzero(differences))
    if not changed or len(differences) < MIN_PAIRED_ROWS:
        return 1.0

    from scipy.stats import binomtest, ttest_1samp  # It takes most of a second to import.

    if np.isin(np.array([first, second]), (0, 1)).all():
        return float(binomtest(int((differences > 0).sum()), changed).pvalue)
    is_constant = np.ptp(differences) <= 1e-12 * np.abs(differences).max()
    return 0.0 if is_constant else float(ttest_1samp(differences, 0).pvalue)


def interval_of(scores: NDArray[np.float64], is_loss: bool) -> tuple[float, float] | None:
    """Return the 95% interval of the mean: Wilson's for right-or-wrong scores, and otherwise Student's."""
    from scipy.stats import binomtest, sem, t  # The objectives import this module, and training starts without SciPy.

    if not is_loss and np.isin(scores, (0, 1)).all():
        low, high = binomtest(int(scores.sum()), len(scores)).proportion_ci(method="wilson")
        return low, high
    if len(scores) < 2:
        return None
    margin = t.ppf(0.975, len(scores) - 1) * sem(scores)
    return max(0, scores.mean() - margin), min(np.inf if is_loss else 1, scores.mean() + margin)


def is_clearly_higher(scores: ArrayLike, other: ArrayLike) -> bool:
    """Return whether scores [rows] are higher than another model's on the same rows, by more than the noise."""
    return bool(np.subtract(scores, other, dtype=np.float64).sum() > 0 and paired_p_value(scores, other) < SIGNIFICANCE)


def bootstrap_interval(statistic: Callable[[NDArray[np.intp]], float], rows: int) -> tuple[tuple[float, float], float]:
    """Return the 95% percentile interval of a statistic of row indices, and the two-sided p-value of its being 0."""
    generator = np.random.default_rng(0)
    values = np.array([statistic(generator.integers(rows, size=rows)) for _ in range(_RESAMPLES)])
    low, high = np.quantile(values, (0.025, 0.975))
    p_value = 2 * (min((values <= 0).sum(), (values >= 0).sum()) + 1) / (_RESAMPLES + 1)
    return (float(low), float(high)), min(1.0, p_value) if rows >= MIN_PAIRED_ROWS else 1.0
