"""Streamed replies from a run's model, prompted with the tokens that it was trained on."""

import threading
import time
from collections.abc import Callable

from finetune_engine.contract.chat import Reply, Sampling
from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import Message, RowError
from finetune_engine.infer.generation.engine import create_engine
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.generation.text_stream import TextStream
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.generate import max_context
from finetune_engine.util.units import plural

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
    with models.using(base) as model:
        try:
            prompt_ids, notices = _prompt(models, messages, sampling.system_prompt, max_context(model))
        except RowError as error:
            raise InputError("Cannot ask the model", f"The conversation {error}.", "Start a new one.") from None
        max_new_tokens = min(sampling.max_tokens or models.default_reply_tokens, max_context(model) - len(prompt_ids))
        request = TextRequest(prompt_ids, max_new_tokens, models.stop_ids, sampling)
        stream = TextStream(models.renderer, models.stop_ids, prompt_ids if models.continues_text else None)

        def send_text(token: int) -> None:
            request.is_finished |= cancelled.is_set()
            if text := stream.add(token, is_last=request.is_finished):
                on_text(text)

        request.on_token = send_text
        began = time.perf_counter()
        create_engine(model).run([request], lambda _: None)
    if len(request.reply_ids) == max_new_tokens and not request.has_stopped and not models.continues_text:
        notices.append(f"The reply was cut off after {max_new_tokens:,} tokens.")
    notices = [*models.notices, *notices]
    models.notices = []  # What is said of the models is said only with the first reply.
    return Reply(tokens=len(request.reply_ids), seconds=time.perf_counter() - began, notices=notices)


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
