"""The opening tokens that examples have in common, which need computing only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SHORTEST_SHARED = 4


def prefix_order(sequences: Sequence[NDArray[Any]]) -> list[int]:
    """Their positions in dictionary order, where each shares the most with the one just before it."""
    return sorted(range(len(sequences)), key=lambda at: sequences[at].astype(">u4").tobytes())


def shared_prefix_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    shared = int(differences[0]) if len(differences) else length
    return shared if shared >= _SHORTEST_SHARED else 0


def shared_tokens(sequences: Sequence[NDArray[Any]]) -> int:
    """How many of their tokens repeat another's opening."""
    ordered = [sequences[at] for at in prefix_order(sequences)]
    return sum(map(shared_prefix_length, ordered, ordered[1:]))
