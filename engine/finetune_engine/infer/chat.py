"""Streamed replies from a run's model, prompted with the tokens that it was trained on."""

import threading
import time
from collections.abc import Callable

import torch
from transformers.generation import BaseStreamer

from finetune_engine.contract.chat import Reply, Sampling
from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Message
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.generate import generate, max_context
from finetune_engine.util.units import plural

_MAX_REPLY_TOKENS = 1024
_MAX_CONTINUATION_TOKENS = 128
"""Plain text has no natural place to stop."""
_PROMPT_SHARE_OF_CONTEXT = 0.75


def reply(
    models: RunModels,
    messages: list[Message],
    on_text: Callable[[str], None],
    cancelled: threading.Event,
    sampling: Sampling | None = None,
    base: bool = False,
) -> Reply:
    """Answer the last message, and pass the text to `on_text` as it comes. Without `sampling`, the reply is greedy."""
    sampling = sampling or Sampling()
    wanted_tokens = sampling.max_tokens or (_MAX_CONTINUATION_TOKENS if models.continues_text else _MAX_REPLY_TOKENS)

    def should_stop(has_stopped: bool) -> bool:
        return has_stopped or cancelled.is_set()

    with models.using(base) as model:
        prompt_ids, notices = _prompt(models, messages, sampling.system_prompt, max_context(model))
        max_new_tokens = min(wanted_tokens, max_context(model) - len(prompt_ids))
        streamer = _TextStreamer(models, prompt_ids, on_text)
        began = time.perf_counter()
        (reply_ids,) = generate(model, [prompt_ids], models.stop_ids, max_new_tokens, should_stop, sampling, streamer)
    if len(reply_ids) == max_new_tokens and reply_ids[-1] not in models.stop_ids and not models.continues_text:
        notices.append(f"The reply was cut off after {max_new_tokens:,} tokens.")
    notices = [*models.notices, *notices]
    models.notices = []  # What is said of the models is said only with the first reply.
    return Reply(tokens=len(reply_ids), seconds=time.perf_counter() - began, notices=notices)


def _prompt(
    models: RunModels, messages: list[Message], system_prompt: str | None, context_length: int
) -> tuple[list[int], list[str]]:
    """Return the tokens of as much of the conversation as leaves room for a reply, and a notice if that is not all."""
    notices = []
    if models.continues_text:
        ids = models.renderer.text_ids(messages[-1]["content"])
    else:
        for dropped_exchanges, start in enumerate(range(0, len(messages), 2)):
            ids = models.renderer.prompt_ids(messages[start:], system_prompt)
            notices = [f"The first {plural(dropped_exchanges, 'exchange')} no longer fit."] if start else []
            if len(ids) <= context_length * _PROMPT_SHARE_OF_CONTEXT:
                break
    if len(ids) >= context_length:
        cause = f"It has {len(ids):,} tokens, and the model handles {context_length:,}."
        raise InputError("The message is too long", cause, "Shorten it.")
    return ids, notices


class _TextStreamer(BaseStreamer):  # type: ignore[misc]
    """Turns generated tokens into text, without the template's framing, and never in the middle of a character."""

    def __init__(self, models: RunModels, prompt_ids: list[int], on_text: Callable[[str], None]) -> None:
        self._renderer = models.renderer
        self._stop_ids = models.stop_ids
        self._on_text = on_text
        # A continuation is decoded after its prompt, since some tokenizers drop the space before a first word.
        self._ids = list(prompt_ids) if models.continues_text else []
        hidden_ids = (
            prompt_ids if models.continues_text else self._renderer.text_ids(self._renderer.template.reply_prefix)
        )
        self._hidden_prefix = self._renderer.decode(hidden_ids, skip_special=True)
        self._has_seen_prompt = False
        self._sent_characters = 0

    def put(self, value: torch.Tensor) -> None:
        """Take the prompt's ids on the first call, and one new token [1] on each later call."""
        if self._has_seen_prompt:
            self._ids += [token for token in value.tolist() if token not in self._stop_ids]
            self._send_new_text(is_final=False)
        self._has_seen_prompt = True

    def end(self) -> None:
        self._send_new_text(is_final=True)

    def _send_new_text(self, is_final: bool) -> None:
        text = self._renderer.decode(self._ids, skip_special=True)
        if not is_final and (text.endswith("\N{REPLACEMENT CHARACTER}") or self._hidden_prefix.startswith(text)):
            return
        text = text.removeprefix(self._hidden_prefix)
        if len(text) > self._sent_characters:
            self._on_text(text[self._sent_characters :])
            self._sent_characters = len(text)
