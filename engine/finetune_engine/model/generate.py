"""Replies to held-out examples, several at once, from the tokens that training sees."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.data.examples import Examples
from finetune_engine.model.facts import context_length
from finetune_engine.model.ops.trainable_tokens import stored_weight

_OPENING_TOKENS = 32
_MOST_ROWS_AT_ONCE = 64


class Question(NamedTuple):
    prompt: list[int]
    reference: list[int]
    """The example's last reply, with its end token; or for plain text, what follows its opening."""


def question_in(examples: Examples, number: int) -> Question:
    ids, labels = examples.tokens(number)
    if examples.store.summary.format == "text":
        ids = ids[: 2 * _OPENING_TOKENS]
        start = len(ids) // 2
    else:
        start = int(np.flatnonzero(labels == IGNORE_INDEX)[-1]) + 1
    return Question(ids[:start].tolist(), ids[start:].tolist())


def limit_of(model: Any) -> int:
    return context_length(model.config) or 2**31


def many_replies(
    model: Any,
    prompts: Mapping[int, list[int]],
    stop_ids: list[int],
    most_tokens: int,
    budget: int,
    on_progress: Callable[[float], None],
) -> dict[int, list[int]]:
    """Prompts of like length go together, in batches of up to `budget` tokens."""
    waiting = sorted(prompts, key=lambda number: (-len(prompts[number]), number))
    replies: dict[int, list[int]] = {}

    def should_end(have_stopped: bool) -> bool:
        on_progress(len(replies) / len(prompts))
        return have_stopped

    while waiting:
        longest = len(prompts[waiting[0]])
        room = min(most_tokens, limit_of(model) - longest)
        numbers = waiting[: max(1, min(_MOST_ROWS_AT_ONCE, budget // (longest + room)))]
        if room < most_tokens:  # The context's end must not cut off the replies to shorter prompts.
            numbers = [number for number in numbers if len(prompts[number]) == longest]
        try:
            written = greedy_replies(model, [prompts[number] for number in numbers], stop_ids, room, should_end)
        except torch.OutOfMemoryError:
            if len(numbers) == 1:
                raise
            budget = len(numbers) // 2 * (longest + room)
            continue
        replies |= zip(numbers, written, strict=True)
        del waiting[: len(numbers)]
    return replies


def greedy_replies(
    model: Any, prompts: list[list[int]], stop_ids: list[int], most_tokens: int, should_end: Callable[[bool], bool]
) -> list[list[int]]:
    """Each ends with its stop token if it stopped by itself.

    After every token, `should_end` is told whether all have stopped. It alone decides, so that ranks can agree.
    """
    device, longest = stored_weight(model.get_output_embeddings()).device, max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    stops = torch.tensor(stop_ids, device=device)

    def is_over(written: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        have_stopped = bool(torch.isin(written[:, longest:], stops).any(dim=1).all())
        return torch.full((len(ids),), should_end(have_stopped), device=device)

    # The model's own settings may hold a repetition penalty, which would count against the end token.
    owner = model.get_base_model() if hasattr(model, "peft_config") else model
    own_settings, owner.generation_config = owner.generation_config, transformers.GenerationConfig()
    try:
        written = owner.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            use_cache=True,
            disable_compile=True,  # On a GPU, transformers compiles models with a static cache, which takes minutes.
            max_new_tokens=most_tokens,
            stopping_criteria=[is_over],
            synced_gpus=False,
        )
    finally:
        owner.generation_config = own_settings
    rows = written[:, longest:].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stop_ids), len(row))] for row in rows]
