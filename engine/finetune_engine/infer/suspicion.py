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

    `losses` are `LOSS_DTYPE` records in the order of their steps. Each is set against the median of those around it,
    since early losses are high for every example.
    """
    values = losses["loss"].astype(np.float64)
    if has_one_right_reply:  # The negative margin is the log of the odds against the whole reply.
        values = np.maximum(values, _MIN_LOSS)
        values += np.log(-np.expm1(-values))
    else:
        values /= examples.index["trained"][losses["example"]]
    for part in np.array_split(values, max(1, len(values) // _LOSSES_PER_BASELINE)):
        part -= np.median(part) if len(part) else 0
    counts = np.bincount(losses["example"], minlength=len(examples))
    return np.bincount(losses["example"], values, len(examples)) / np.where(counts, counts, np.nan)


def on_the_scale_of(reference: Scores, scores: Scores) -> Scores:
    """Return each score as the value of `reference` at the same quantile.

    Held-out examples are never memorised, so their scores spread wider, although they are wrong just as often.
    """
    is_known = ~np.isnan(scores)
    quantiles = (scores[is_known].argsort().argsort() + 0.5) / is_known.sum()
    rescaled = scores.copy()
    rescaled[is_known] = np.nanquantile(reference, quantiles)
    return rescaled
