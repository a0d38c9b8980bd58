"""Reads the data's replies as text, which is what a task is recognised from."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Self

import numpy as np

from finetune_engine.data.json_replies import json_in
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.util.units import ceil_div

_SAMPLED_REPLIES = 500
_MIN_JSON_SHARE = 0.9


@dataclass(frozen=True)
class Replies:
    """Reads the data's replies once, on demand. All are read only for a task that a sample of them could be for."""

    read_sample: Callable[[], Sequence[str]]
    read_all: Callable[[], Sequence[str]]
    read_sample_prompts: Callable[[], Sequence[str]]
    has_label_column: bool
    column: str
    """The replies' column, if they have one."""

    @classmethod
    def of(cls, examples: Examples, renderer: Renderer) -> Self:
        return cls(
            lambda: [reply_text(tokens, renderer) for tokens in _sampled_tokens(examples)],
            lambda: labels_of(examples, renderer),
            lambda: prompts_of(examples, renderer, _sampled_indices(examples)),
            examples.store.summary.format == "text_label",
            examples.store.summary.roles.get("response", ""),
        )

    @cached_property
    def sample(self) -> Sequence[str]:
        return self.read_sample()

    @cached_property
    def texts(self) -> Sequence[str]:
        """Each example's reply."""
        return self.read_all()

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.texts)

    @cached_property
    def are_json(self) -> bool:
        valid = sum(json_in(reply) is not None for reply in self.sample)
        return valid > 0 and valid >= _MIN_JSON_SHARE * len(self.sample)


def labels_of(examples: Examples, renderer: Renderer) -> list[str]:
    """Return each example's last reply, without the white space at its ends."""
    as_text = cache(partial(reply_text, renderer=renderer))
    return list(map(as_text, reply_tokens(examples, range(len(examples)))))


def reasoning_share(examples: Examples, renderer: Renderer) -> float:
    """Return the share of some sampled replies that reason before they answer."""
    sampled = [renderer.reply_parts(tokens, tokens[-1:]) for tokens in _sampled_tokens(examples)]
    return sum(bool(parts.reasoning) for parts in sampled) / max(1, len(sampled))


def _sampled_tokens(examples: Examples) -> Iterator[tuple[int, ...]]:
    return reply_tokens(examples, _sampled_indices(examples))


def _sampled_indices(examples: Examples) -> range:
    return range(0, len(examples), max(1, ceil_div(len(examples), _SAMPLED_REPLIES)))


def prompts_of(examples: Examples, renderer: Renderer, indices: Sequence[int]) -> list[str]:
    """Return the text of each example's last message before its reply."""
    return [renderer.last_message(examples.eval_prompt(index).prompt_ids) for index in indices]


def reply_tokens(examples: Examples, indices: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield the tokens of each conversation's last reply, which follow its last untrained token."""
    ids, trained = np.asarray(examples.store.ids), np.asarray(examples.store.trained)
    chosen = examples.index[np.array(indices, np.intp)]
    for start, end in zip(chosen["start"].tolist(), (chosen["start"] + chosen["length"]).tolist(), strict=True):
        yield tuple(ids[end - int(trained[start:end][::-1].argmin()) : end].tolist())


def reply_text(tokens: tuple[int, ...], renderer: Renderer) -> str:
    return renderer.reply_text(list(tokens), stop_ids=[tokens[-1]]).strip()
