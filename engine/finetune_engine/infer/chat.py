"""Streamed replies from a run's model, prompted with the tokens that it was trained on."""

import threading
import time
from collections.abc import Callable

import torch
import transformers

from finetune_engine.contract.chat import Reply, Sampling
from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Message
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.generate import limit_of
from finetune_engine.util.units import plural

_MAX_REPLY_TOKENS = 1024
_MAX_CONTINUATION_TOKENS = 128
"""Plain text has no natural place to stop."""


def reply(
    models: RunModels,
    messages: list[Message],
    on_text: Callable[[str], None],
    cancelled: threading.Event,
    sampling: Sampling | None = None,
    base: bool = False,
) -> Reply:
    sampling, is_text = sampling or Sampling(), models.continues_text
    with models.using(base) as model:
        prompt, notices = _prompt(models, messages, sampling.system_prompt, limit_of(model))
        wanted = sampling.max_tokens or (_MAX_CONTINUATION_TOKENS if is_text else _MAX_REPLY_TOKENS)
        room, began = min(wanted, limit_of(model) - len(prompt)), time.perf_counter()
        ids = torch.tensor([prompt], device=model.device)
        random = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        written = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            use_cache=True,
            disable_compile=True,
            max_new_tokens=room,
            eos_token_id=models.stop_ids,
            pad_token_id=models.stop_ids[0],
            streamer=_TextStream(models, prompt, on_text),
            stopping_criteria=[lambda *_, **__: torch.tensor([cancelled.is_set()], device=ids.device)],
            **random if sampling.temperature else {},
        )[0, len(prompt) :].tolist()
    if len(written) == room and written[-1] not in models.stop_ids and not is_text:
        notices.append(f"The reply was cut off after {room:,} tokens.")
    notices, models.notices = [*models.notices, *notices], []
    return Reply(tokens=len(written), seconds=time.perf_counter() - began, notices=notices)


def _prompt(models: RunModels, messages: list[Message], system: str | None, limit: int) -> tuple[list[int], list[str]]:
    """As much of the conversation as leaves room for a reply."""
    is_text = models.continues_text
    starts = [len(messages) - 1] if is_text else range(0, len(messages), 2)
    for start in starts:
        if is_text:
            ids = models.renderer.text_ids(messages[-1]["content"])
        else:
            ids = models.renderer.prompt_ids(messages[start:], system)
        if len(ids) <= limit * 3 // 4 or (start == starts[-1] and len(ids) < limit):
            forgotten = 0 if is_text else start // 2
            return ids, [f"The first {plural(forgotten, 'exchange')} no longer fit."] if forgotten else []
    cause = f"It has {len(ids):,} tokens, and the model handles {limit:,}."
    raise InputError("The message is too long", cause, "Shorten it.")


class _TextStream(transformers.generation.BaseStreamer):  # type: ignore[misc]
    """Turns generated tokens into text, without the template's framing and never in mid-character."""

    def __init__(self, models: RunModels, prompt: list[int], on_text: Callable[[str], None]) -> None:
        self._renderer, self._stop_ids, self._on_text = models.renderer, models.stop_ids, on_text
        # A continuation is decoded after its prompt, since some tokenizers drop a first word's space.
        self._ids = list(prompt) if models.continues_text else []
        lead = prompt if models.continues_text else self._renderer.text_ids(self._renderer.template.lead)
        self._lead = self._renderer.decode(lead, skip_special=True)
        self._seen_prompt, self._sent = False, 0

    def put(self, value: torch.Tensor) -> None:
        if self._seen_prompt:
            self._ids += [token for token in value.tolist() if token not in self._stop_ids]
            self._flush(final=False)
        self._seen_prompt = True

    def end(self) -> None:
        self._flush(final=True)

    def _flush(self, final: bool) -> None:
        text = self._renderer.decode(self._ids, skip_special=True)
        if not final and (text.endswith("\ufffd") or self._lead.startswith(text)):
            return
        text = text.removeprefix(self._lead)
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)
