"""The prefixes that token sequences share, which need to be computed only once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int64]

_MIN_SHARED_LENGTH = 4


def prefix_order(sequences: Sequence[TokenIds]) -> list[int]:
    """Return the sequences' indices in lexicographic order, in which each shares the most with the one before it."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())


def common_prefix_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def shared_prefix_length(first: TokenIds, second: TokenIds) -> int:
    """Return how many leading tokens two sequences share, or 0 if they are too few to be worth sharing."""
    shared = common_prefix_length(first, second)
    return shared if shared >= _MIN_SHARED_LENGTH else 0


def shared_tokens(sequences: Sequence[TokenIds]) -> int:
    """Return how many of the sequences' tokens repeat another sequence's prefix."""
    ordered = [sequences[index] for index in prefix_order(sequences)]
    return sum(map(shared_prefix_length, ordered, ordered[1:]))
