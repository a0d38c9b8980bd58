"""A few held-out prompts, answered by the model while it trains."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from finetune_engine.contract.events import Sample
from finetune_engine.data.examples import Examples
from finetune_engine.model.generate import greedy_replies, limit_of, question_in
from finetune_engine.train.model import Trainee
from finetune_engine.train.stepper import Stepper

_MOST_TOKENS = 64
_SHOWN_CHARS = 400


@torch.no_grad()
def sample_replies(
    stepper: Stepper, trainee: Trainee, examples: Examples, step: int, seconds: float
) -> Iterator[Sample]:
    """Every rank writes the same replies, since under FSDP none can alone. They are cut off after `seconds`."""
    strategy, loss, renderer, count = stepper.strategy, trainee.loss, trainee.renderer, stepper.spec.eval_samples
    shorter_half = np.argsort(examples.index["length"], kind="stable")[: max(count, len(examples) // 2)]
    questions = [question_in(examples, n) for n in shorter_half[:: max(1, len(shorter_half) // count)][:count]]
    room = limit_of(loss.model) - max(len(question.prompt) for question in questions)
    most = min(_MOST_TOKENS, room, 8 + max(len(question.reference) for question in questions))
    deadline, path, replies = time.monotonic() + seconds, loss.path, []

    def should_end(have_stopped: bool) -> bool:
        return strategy.any(have_stopped or time.monotonic() > deadline)

    def write() -> None:
        replies.extend(greedy_replies(loss.model, [q.prompt for q in questions], trainee.stop_ids, most, should_end))

    stepper.module.eval()
    loss.take("plain")
    try:
        stepper.module(write)
    finally:
        loss.take(path)
        stepper.module.train()
    for question, reply in zip(questions, replies, strict=True):
        yield Sample(
            step=step,
            prompt=renderer.last_message(question.prompt)[-_SHOWN_CHARS:],
            reference=renderer.reply_text(question.reference, trainee.stop_ids)[:_SHOWN_CHARS],
            reply=renderer.reply_text(reply, trainee.stop_ids),
            stopped=reply[-1] in trainee.stop_ids,
        )
