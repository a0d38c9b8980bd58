"""A run's base against its tuned model, on examples that it was not trained on."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_engine.data import split
from finetune_engine.data.examples import Examples
from finetune_engine.data.prepare import prepare_eval_data
from finetune_engine.disk import replace_text
from finetune_engine.errors import FinetuneError, InputError
from finetune_engine.folder import RunFolder
from finetune_engine.infer.loading import RunModels, limit_of
from finetune_engine.infer.scoring import summed_losses
from finetune_engine.models.card import write_card
from finetune_engine.outcome import Answered, Outcome, Scores
from finetune_engine.presets import general_text
from finetune_engine.protocol import Progress
from finetune_engine.train.generation import Question, greedy_replies, question_in
from finetune_engine.train.run import load_data
from finetune_engine.units import plural

_SHORT_REPLY_TOKENS = 32
_LONG_REPLIES = {"cpu": 8, "card": 64}
_MOST_REPLY_TOKENS = 512
_MOST_ROWS_AT_ONCE = 64
_MOST_LISTED = 200


def evaluate(
    folder: RunFolder, data: str | None, most_rows: int | None, checkpoint: str | None, progress: Progress
) -> Outcome:
    models = RunModels(folder, checkpoint, progress)
    examples, notices = _examples(models, data, progress)
    if most_rows and most_rows < len(examples):
        notices.append(f"This is a seeded sample of {most_rows:,} of the {len(examples):,} examples.")
        examples = split.sample(examples, most_rows, models.spec.seed)
    exam = _Exam.of(models, examples, progress)
    base = exam.sit(base=True)
    models.unload_base()
    tuned = exam.sit(base=False)

    means, rows = tuned.losses / examples.index["trained"], examples.store.sequences["row"][examples.index["sequence"]]
    answered = [
        Answered(
            row=int(rows[number]),
            prompt=models.renderer.last_message(question.prompt),
            reference=exam.text(question.reference),
            base=exam.text(base.replies[number]),
            tuned=exam.text(tuned.replies[number]),
            loss=means[number],
            is_exact=exam.is_exact(number, tuned.replies[number]),
        )
        for number, question in exam.questions.items()
    ]
    outcome = Outcome(
        step=models.note.step,
        data=data,
        rows=len(examples),
        generated_rows=len(answered),
        base=base.scores,
        tuned=tuned.scores,
        examples=sorted(answered, key=lambda one: (one.is_exact, -(one.loss or 0)))[:_MOST_LISTED],
        notices=notices + models.notices,
    )
    if checkpoint is None:
        with contextlib.suppress(OSError):  # A run on read-only storage can be evaluated all the same.
            replace_text(folder.eval_file, outcome.model_dump_json())
            write_card(folder, folder.model_dir, "result")
    return outcome


def _examples(models: RunModels, data: str | None, progress: Progress) -> tuple[Examples, list[str]]:
    spec = models.spec
    if data is None:
        if not len(held_out := load_data(spec, progress)[1].held_out):
            raise InputError("Nothing was held out", "This run trained on all its examples.", "Give some with --data.")
        return held_out, []
    settings = spec.replace({"eval_data": data} | ({} if data == spec.eval_data else {"eval_split": None}))
    given, notices = prepare_eval_data(settings, models.renderer, spec.max_length or 2048, progress), []
    if dropped := given.dropped():
        notices.append(f"{plural(len(dropped), 'row')} could not be used; {dropped[0].place} {dropped[0].reason}.")
    with contextlib.suppress(FinetuneError):  # The training data may be gone by now.
        unseen = split.without_prompts_of(given.examples, load_data(spec, progress)[1].train)
        if seen := len(given.examples) - len(unseen):
            notices.append(f"The prompts of {plural(seen, 'example')} were trained on, which flatters the result.")
    return given.examples, notices


class _Sitting(NamedTuple):
    scores: Scores
    losses: NDArray[np.float64]
    replies: dict[int, list[int]]


@dataclass(frozen=True)
class _Exam:
    models: RunModels
    examples: Examples
    questions: dict[int, Question]
    """All of them where the replies are short, and otherwise an even sample."""
    is_short: bool
    progress: Progress

    @classmethod
    def of(cls, models: RunModels, examples: Examples, progress: Progress) -> "_Exam":
        questions = {number: question_in(examples, number) for number in range(len(examples))}
        usual = np.quantile([len(question.reference) for question in questions.values()], 0.9)
        is_short = bool(usual <= _SHORT_REPLY_TOKENS) and examples.store.summary.format != "text"
        stride = 1 if is_short else -(-len(examples) // _LONG_REPLIES["cpu" if models.device.type == "cpu" else "card"])
        return cls(models, examples, dict(list(questions.items())[::stride]), is_short, progress)

    def text(self, ids: list[int]) -> str:
        return self.models.renderer.reply_text(ids, self.models.stop_ids)

    def is_exact(self, number: int, reply: list[int]) -> bool:
        """Apart from white space at its ends, and only if it stopped."""
        wanted = self.text(self.questions[number].reference)
        return reply[-1] in self.models.stop_ids and self.text(reply).strip() == wanted.strip()

    def sit(self, base: bool) -> _Sitting:
        models, who = self.models, "the base model" if base else "the tuned model"
        with models.using(base) as model:
            prose = np.array(models.renderer.text_ids(general_text()))
            size = min(limit_of(model), 512)
            general = [(part, part) for part in np.split(prose, range(size, len(prose) - 1, size))]
            general = [(ids[:size], labels[:size]) for ids, labels in general]
            rows = [*map(self.examples.tokens, range(len(self.examples))), *general]
            sums = summed_losses(
                model, models.spec, models.dtype, rows, lambda done: self.progress(f"Scoring {who}", done)
            )
            replies = self._replies(model, f"Asking {who}")
        losses, is_chat = sums[: len(self.examples)], self.examples.store.summary.format != "text"
        loss = float(losses.sum() / self.examples.index["trained"].sum())
        scores = Scores(
            loss=loss if math.isfinite(loss) else None,
            exact_match=np.mean([self.is_exact(*reply) for reply in replies.items()]) if self.is_short else None,
            stop_rate=np.mean([reply[-1] in models.stop_ids for reply in replies.values()]) if is_chat else None,
            general_loss=sums[len(self.examples) :].sum() / sum(len(ids) - 1 for ids, _ in general),
        )
        return _Sitting(scores, losses, replies)

    def _replies(self, model: Any, activity: str) -> dict[int, list[int]]:
        """Prompts of like length go together. A reply has room for twice the longest reference."""
        wanted = min(_MOST_REPLY_TOKENS, 2 * max(len(question.reference) for question in self.questions.values()) + 4)
        waiting = sorted(self.questions, key=lambda number: -len(self.questions[number].prompt))
        replies: dict[int, list[int]] = {}

        def should_end(have_stopped: bool) -> bool:
            self.progress(activity, len(replies) / len(self.questions))
            return have_stopped

        tokens = 8 * self.models.spec.micro_batch_tokens
        while waiting:
            longest = len(self.questions[waiting[0]].prompt)
            numbers = waiting[: max(1, min(_MOST_ROWS_AT_ONCE, tokens // (longest + wanted)))]
            prompts, room = [self.questions[n].prompt for n in numbers], min(wanted, limit_of(model) - longest)
            try:
                written = greedy_replies(model, prompts, self.models.stop_ids, room, should_end)
            except torch.OutOfMemoryError:
                if len(numbers) == 1:
                    raise
                tokens = len(numbers) // 2 * (longest + wanted)
                continue
            replies |= zip(numbers, written, strict=True)
            del waiting[: len(numbers)]
        return replies
