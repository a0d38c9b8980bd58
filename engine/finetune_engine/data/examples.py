"""Stored sequences cut to `max_length`: the examples that a run trains on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import Spec
from finetune_engine.data.cache import TokenStore, reply_ends
from finetune_engine.data.shuffle import mix

EXAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("trained", "<i4"), ("sequence", "<i4"), ("group", "<u8")])
"""Examples of one `group` have the same prompt, and stay on one side of the held-out split."""

_TEXT_WINDOW = 1024
_ALWAYS_AFFORDABLE = 2048
_LONGEST_BY_DEFAULT = 8192
_TEXT_PROMPT_TOKENS = 32


class EvalPrompt(NamedTuple):
    """An example, split into what a model is given and what it should write."""

    prompt_ids: list[int]
    reference_ids: list[int]
    """The example's last reply with its end token or, for plain text, what follows the prompt."""


@dataclass(frozen=True)
class Examples:
    store: TokenStore
    index: NDArray[Any]

    def __len__(self) -> int:
        return len(self.index)

    def tokens(self, number: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """An example's `input_ids`, and its `labels` lined up with them."""
        start, length = int(self.index["start"][number]), int(self.index["length"][number])
        ids = np.array(self.store.ids[start : start + length], np.int64)
        labels = np.where(self.store.trained[start : start + length], ids, IGNORE_INDEX)
        labels[0] = IGNORE_INDEX
        return ids, labels

    @property
    def lengths(self) -> NDArray[np.int32]:
        """The number of tokens in each example. Shape [examples]."""
        return self.index["length"]

    def tokenized(self, indices: Iterable[int]) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Return the `input_ids` and `labels` of each of these examples."""
        return [self.tokens(index) for index in indices]

    def eval_prompt(self, index: int) -> EvalPrompt:
        ids, labels = self.tokens(index)
        if self.store.summary.format == "text":
            ids = ids[: 2 * _TEXT_PROMPT_TOKENS]
            reply_start = len(ids) // 2
        else:
            reply_start = int(np.flatnonzero(labels == IGNORE_INDEX)[-1]) + 1
        return EvalPrompt(ids[:reply_start].tolist(), ids[reply_start:].tolist())

    def select(self, chosen: NDArray[Any]) -> Self:
        return replace(self, index=self.index[chosen])


def choose_max_length(store: TokenStore, spec: Spec, model_limit: int | None) -> int:
    """By default, room for every conversation, except for the longest hundredth where those are very long."""
    spec.check_max_length(model_limit)
    if spec.max_length is not None:
        return spec.max_length
    lengths = store.sequences["length"]
    if not len(lengths):
        wanted = _TEXT_WINDOW
    elif store.summary.format == "text":
        wanted = min(int(lengths.max()), _TEXT_WINDOW)
    else:
        most = int(np.quantile(lengths, 0.99, method="higher"))
        wanted = min(int(lengths.max()), max(_ALWAYS_AFFORDABLE, most), _LONGEST_BY_DEFAULT)
    return min(-(-wanted // 64) * 64, model_limit or _LONGEST_BY_DEFAULT)


def cut(store: TokenStore, max_length: int) -> Examples:
    return Examples(store, (_windows if store.summary.format == "text" else _leading_exchanges)(store, max_length))


def _windows(store: TokenStore, max_length: int) -> NDArray[Any]:
    """Each window starts with the last token of the one before, so every token is predicted exactly once."""
    sequences, stride = store.sequences, max_length - 1
    counts = -(-(sequences["length"] - 1) // stride)
    owner = np.repeat(np.arange(len(sequences)), counts)
    offset = (np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)) * stride
    index = np.empty(len(owner), EXAMPLE)
    index["sequence"] = owner
    index["start"] = sequences["start"][owner] + offset
    index["length"] = np.minimum(sequences["length"][owner] - offset, max_length)
    index["trained"] = index["length"] - 1
    index["group"] = mix(sequences["prompt_hash"][owner] + offset.astype(np.uint64))
    return index


def _leading_exchanges(store: TokenStore, max_length: int) -> NDArray[Any]:
    """A sequence that is too long ends with its last whole reply that fits, and is left out if none does."""
    sequences = store.sequences
    index = np.empty(len(sequences), EXAMPLE)
    index["sequence"] = np.arange(len(sequences))
    index["group"] = sequences["prompt_hash"]
    for field in ("start", "length", "trained"):
        index[field] = sequences[field]
    for number in np.flatnonzero(sequences["length"] > max_length):
        start = int(sequences["start"][number])
        trained = np.asarray(store.trained[start : start + max_length + 1])
        ends = reply_ends(trained)
        length = ends[ends <= max_length].max(initial=0)
        index["length"][number], index["trained"][number] = length, np.count_nonzero(trained[:length])
    return index[index["length"] > 0]
