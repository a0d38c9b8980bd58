"""Scores how likely each example is to be wrong, from the losses that it had during training.

A model learns a right reply from the other rows as well, but a wrong one only by memorising it, late. So a wrong reply
has a low margin for most of the run: this is the area under the margin of Pleiss et al. (2020).
"""

import numpy as np
from numpy.typing import NDArray

from finetune_engine.data.examples import Examples

Scores = NDArray[np.float64]

_LOSSES_PER_BASELINE = 128
_MIN_LOSS = 1e-4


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
