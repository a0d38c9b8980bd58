"""Streamed replies from a run's model, prompted with the tokens that it was trained on."""

import threading
import time
from collections.abc import Callable

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.inference import ChatReport, Sampling
from finetune_engine.contract.tasks import CHAT, TEXT
from finetune_engine.data.formats.fields import places_in
from finetune_engine.data.records import Message, RowError
from finetune_engine.infer.answers import Answerer, TextStream
from finetune_engine.infer.calibration import calibrate
from finetune_engine.infer.run_models import RunModels
from finetune_engine.tasks.base import TaskFacts
from finetune_engine.util.progress import Progress, ignore_progress
from finetune_engine.util.units import plural

_PROMPT_SHARE_OF_CONTEXT = 0.75
_FREE_TEXT = TaskFacts(task="chat", roles={}, longest_reply=0)
"""The base model has learnt no task."""


def tuned_answerer(models: RunModels, task: str | None = None, progress: Progress = ignore_progress) -> Answerer:
    """Return the calibrated answerer for a task, or the run's own. A run that has lost its record and data chats."""
    model = models.tuned()
    try:
        facts = models.record.task_facts(task or (TEXT.name if models.is_trained_on_text else None))
    except InputError as error:
        if task:
            raise
        models.notices.append(f"Replies are free text, since the run's task is not known. {error.cause}")
        facts = models.record.task_facts(CHAT.name)
    if len(places_in(template := facts.roles.get("prompt_template", ""))) > 1:
        models.notices.append(f"The model was trained on several columns. Write each message in this form: {template}")
    answerer = Answerer(models, model, facts)
    calibrate(answerer, progress)
    return answerer


def reply(
    models: RunModels,
    messages: list[Message],
    on_text: Callable[[str], None],
    cancelled: threading.Event,
    sampling: Sampling | None = None,
    base: bool = False,
    on_reasoning: Callable[[str], None] | None = None,
    tuned: Answerer | None = None,
) -> ChatReport:
    """Answer the last message, and pass the answer to `on_text` as it comes. Without `sampling`, the reply is greedy.

    A caller that asks more than once keeps the `tuned_answerer`, and passes it as `tuned`.
    """
    sampling = sampling or Sampling()
    with models.using(base) as model:
        answerer = Answerer(models, model, _FREE_TEXT) if base else tuned or tuned_answerer(models)
        if answerer.facts.info.has_one_right_reply and not answerer.facts.has_conversations:
            messages = messages[-1:]  # It was trained and scored on single messages, and earlier ones would sway it.
        messages = answerer.facts.as_in_training(messages)
        try:
            prompt_ids, notices = _prompt(models, messages, sampling.system_prompt, answerer.context_length)
        except RowError as error:
            raise InputError("Cannot ask the model", f"The conversation {error}.", "Start a new one.") from None
        if len(prompt_ids) > answerer.max_prompt_length:
            cause = f"It has {len(prompt_ids):,} tokens, and the model has room for {answerer.max_prompt_length:,}."
            raise InputError("The message is too long", cause, "Shorten it.")
        pending = answerer.start(prompt_ids, sampling.max_tokens or answerer.default_reply_tokens, sampling)
        pending = answerer.as_prediction(pending, messages[-1]["content"])
        request = pending.request
        stream = TextStream()

        def send_text() -> None:
            request.is_finished |= cancelled.is_set()
            reasoning, text = stream.add(pending.parts(), is_last=request.is_finished)
            if reasoning and on_reasoning:
                on_reasoning(reasoning)
            if text:
                on_text(text)

        request.on_advance = send_text
        began = time.perf_counter()
        (answer,) = answerer.finish([pending], lambda _: None)
        send_text()  # The only label of a classifier needs no pass.
    tokens = len(request.reply_ids)
    if not (answer.has_stopped or cancelled.is_set() or models.continues_text):
        place = ", before it had finished reasoning" if answer.reasoning and not answer.text else ""
        notices.append(f"The reply was cut off after {tokens:,} tokens{place}.")
    notices = [*models.notices, *notices]
    models.notices = []  # What is said of the models is said only with the first reply.
    seconds = time.perf_counter() - began
    return ChatReport(
        tokens=tokens, seconds=seconds, notices=notices, reasoning=answer.reasoning, confidence=answer.confidence
    )


def _prompt(
    models: RunModels, messages: list[Message], system_prompt: str | None, context_length: int
) -> tuple[list[int], list[str]]:
    """Return the tokens of as much of the conversation as leaves room for a reply, and a notice if that is not all."""
    if models.continues_text:
        return models.renderer.text_ids(messages[-1]["content"]), []
    for dropped_exchanges, start in enumerate(range(0, len(messages), 2)):
        ids = models.renderer.prompt_ids(messages[start:], system_prompt)
        notices = [f"The first {plural(dropped_exchanges, 'exchange')} no longer fit."] if start else []
        if len(ids) <= context_length * _PROMPT_SHARE_OF_CONTEXT:
            break
    return ids, notices
