"""This module applies `data_weights`: it repeats or samples each source's examples to give the source its share."""

from collections.abc import Sequence

import numpy as np

from finetune_engine.data.examples import Examples
from finetune_engine.data.split import sample_indices


def weighted(examples: Examples, weights: Sequence[float] | None, seed: int) -> Examples:
    """Resample the examples to the sources' weights, keeping their number. Repeats are spread evenly in a source."""
    if not weights or not len(examples):
        return examples
    sources = examples.of_sequences("source")
    members = [np.flatnonzero(sources == source) for source in range(len(weights))]
    cumulative_weights = np.cumsum([weight * bool(len(own)) for weight, own in zip(weights, members, strict=True)])
    counts = np.diff(np.round(cumulative_weights / cumulative_weights[-1] * len(examples)), prepend=0).astype(int)
    chosen = []
    for own, count in zip(members, counts.tolist(), strict=True):
        if len(own):
            copies, remainder = divmod(count, len(own))
            chosen += [np.tile(own, copies), own[sample_indices(len(own), remainder, seed)]]
    return examples.select(np.sort(np.concatenate(chosen)))
