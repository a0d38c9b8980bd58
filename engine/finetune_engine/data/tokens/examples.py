"""An example is a stored sequence, or a window of one, cut to `max_length`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from finetune_engine.contract.example import Example
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import DEFAULT_MAX_LENGTH_LIMIT, Spec
from finetune_engine.data.shuffle import splitmix64
from finetune_engine.data.tokens.judged import PreferenceBatch
from finetune_engine.data.tokens.store import TokenStore, reply_ends
from finetune_engine.util.units import ceil_div

EXAMPLE_DTYPE = np.dtype(
    [("start", "<i8"), ("length", "<i4"), ("trained", "<i4"), ("sequence", "<i4"), ("group", "<u8")]
)
"""Examples of one `group` have the same prompt, and stay on one side of the held-out split."""

TEXT_WINDOW = 1024
_ALWAYS_KEPT_LENGTH = 2048
_TEXT_PROMPT_TOKENS = 32


class EvalPrompt(NamedTuple):
    """An evaluation prompt splits an example into what a model is given and what it should write."""

    prompt_ids: list[int]
    reference_ids: list[int]
    """The example's last reply with its end token or, for plain text, what follows the prompt."""


def split_before_last_reply(example: Example, is_plain_text: bool) -> EvalPrompt:
    """Split an example before its last reply or, for plain text, after its first few tokens."""
    ids = example.input_ids
    if is_plain_text:
        ids = ids[: 2 * _TEXT_PROMPT_TOKENS]
        reply_start = len(ids) // 2
    else:
        reply_start = int(np.flatnonzero(example.labels == IGNORE_INDEX)[-1]) + 1
    return EvalPrompt(ids[:reply_start].tolist(), ids[reply_start:].tolist())


@dataclass(frozen=True)
class Examples:
    """A view selects some of a token store's examples. `index` has an `EXAMPLE_DTYPE` record for each: [examples]."""

    store: TokenStore
    index: NDArray[np.void]

    def __len__(self) -> int:
        return len(self.index)

    def example(self, index: int) -> Example:
        return self._example_at(int(self.index["start"][index]), int(self.index["length"][index]))

    def take(self, indices: Iterable[int]) -> list[Example]:
        return [self.example(index) for index in indices]

    def rejected_example(self, index: int) -> Example | None:
        """Return the example's prompt with its rejected reply, if it is a pair."""
        sequence = self.store.sequences[self.index["sequence"][index]]
        length = int(sequence["rejected_length"])
        return self._example_at(int(sequence["start"] + sequence["length"]), length) if length else None

    def judged(self, indices: Iterable[int]) -> PreferenceBatch:
        sequences = self.store.sequences
        return PreferenceBatch.of(
            (self.example(index), sequences["is_good"][self.index["sequence"][index]], self.rejected_example(index))
            for index in indices
        )

    def _example_at(self, start: int, length: int) -> Example:
        return Example.of_mask(self.store.ids[start : start + length], self.store.trained[start : start + length])

    @property
    def lengths(self) -> NDArray[np.int32]:
        """Return the number of tokens in each example. Shape [examples]."""
        return self.index["length"]

    @property
    def total_lengths(self) -> NDArray[np.int64]:
        """Return the same, with the second sequence of each pair added. Shape [examples]."""
        return np.asarray(self.lengths + self.of_sequences("rejected_length"))

    def eval_prompt(self, index: int) -> EvalPrompt:
        is_text = self.store.sequences["is_text"][self.index["sequence"][index]]
        return split_before_last_reply(self.example(index), is_text)

    def of_sequences(self, field: str) -> NDArray[Any]:
        """Return one field of `SEQUENCE_DTYPE` for each example's sequence. Shape [examples, ...]."""
        return np.asarray(self.store.sequences[field][self.index["sequence"]])

    def select(self, chosen: NDArray[np.intp] | NDArray[np.bool_] | slice) -> Self:
        """Return the examples that these indices, or this mask, pick out."""
        return replace(self, index=self.index[chosen])

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the examples do. Checkpoints store it, so its algorithm is fixed."""
        digest = xxhash.xxh3_128(self.store.sequences["row_hash"].tobytes())
        for field in ("sequence", "length"):
            digest.update(self.index[field].tobytes())
        return digest.hexdigest()


def choose_max_length(store: TokenStore, spec: Spec, model_limit: int | None) -> int:
    """Return the spec's `max_length`, or else one that fits the data.

    The default has room for every conversation, except for the longest 1% where those are very long.
    """
    spec.check_max_length(model_limit)
    if spec.max_length is not None:
        return spec.max_length
    lengths = store.longer_lengths()
    is_text = store.sequences["is_text"]
    wanted = min(int(lengths[is_text].max(initial=0)), TEXT_WINDOW)
    if len(lengths := lengths[~is_text]):
        percentile_99 = int(np.quantile(lengths, 0.99, method="higher"))
        wanted = max(wanted, min(int(lengths.max()), max(_ALWAYS_KEPT_LENGTH, percentile_99), DEFAULT_MAX_LENGTH_LIMIT))
    return min(ceil_div(wanted or TEXT_WINDOW, 64) * 64, model_limit or DEFAULT_MAX_LENGTH_LIMIT)


def cut_to_length(store: TokenStore, max_length: int) -> Examples:
    """Return the store's examples, none of which is longer than `max_length`."""
    records = np.concatenate([_split_into_windows(store, max_length), _truncate_conversations(store, max_length)])
    return Examples(store, records[np.argsort(records["sequence"], kind="stable")])


def _split_into_windows(store: TokenStore, max_length: int) -> NDArray[np.void]:
    """Cut documents into windows that overlap by one token, so that every token is predicted exactly once."""
    sequences = store.sequences
    stride = max_length - 1
    window_counts = np.ceil((sequences["length"] - 1) / stride).astype(np.int64) * sequences["is_text"]
    sequence_indices = np.repeat(np.arange(len(sequences)), window_counts)
    first_windows = np.repeat(np.cumsum(window_counts) - window_counts, window_counts)
    offset = (np.arange(len(sequence_indices)) - first_windows) * stride
    records = np.empty(len(sequence_indices), EXAMPLE_DTYPE)
    records["sequence"] = sequence_indices
    records["start"] = sequences["start"][sequence_indices] + offset
    records["length"] = np.minimum(sequences["length"][sequence_indices] - offset, max_length)
    records["trained"] = records["length"] - 1
    records["group"] = splitmix64(sequences["prompt_hash"][sequence_indices] + offset.astype(np.uint64))
    has_segments = np.array(["segments" in source.roles for source in store.summary.sources])
    for index in np.flatnonzero(has_segments[sequences["source"][sequence_indices]]):
        start = int(records["start"][index])
        records["trained"][index] = np.count_nonzero(store.trained[start + 1 : start + int(records["length"][index])])
    is_kept: NDArray[np.bool_] = records["trained"] > 0
    return records[is_kept]


def _truncate_conversations(store: TokenStore, max_length: int) -> NDArray[np.void]:
    """Cut each conversation after its last whole reply that fits, and leave it out if none does.

    A pair has one reply in each of its sequences, so it is kept or left out whole.
    """
    sequences = store.sequences
    records = np.empty(len(sequences), EXAMPLE_DTYPE)
    records["sequence"] = np.arange(len(sequences))
    records["group"] = sequences["prompt_hash"]
    for field in ("start", "length", "trained"):
        records[field] = sequences[field]
    for index in np.flatnonzero((sequences["length"] > max_length) & ~sequences["is_text"]):
        start = int(sequences["start"][index])
        trained = np.asarray(store.trained[start : start + max_length + 1])
        ends = reply_ends(trained)
        length = ends[ends <= max_length].max(initial=0)
        records["length"][index] = length
        records["trained"][index] = np.count_nonzero(trained[:length])
    is_kept: NDArray[np.bool_] = (records["length"] > 0) & ~sequences["is_text"]
    return records[is_kept & (sequences["rejected_length"] <= max_length)]
