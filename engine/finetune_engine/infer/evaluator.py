"""The scores and replies of one model on a set of examples."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.evaluation import Scores
from finetune_engine.contract.presets import general_text
from finetune_engine.data.examples import Examples
from finetune_engine.hardware.device import capabilities
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.generate import Question, limit_of, many_replies, question_in
from finetune_engine.model.score import Scored, score
from finetune_engine.util.progress import Progress

MOST_LISTED = 200
_SHORT_REPLY_TOKENS = 32
_LONG_REPLIES = {"cpu": 8, "card": 64}
_MOST_REPLY_TOKENS = 512


class Sitting(NamedTuple):
    scores: Scores
    losses: NDArray[np.float64]
    """Of each example, a token."""
    replies: dict[int, list[int]]


@dataclass(frozen=True)
class Exam:
    models: RunModels
    examples: Examples
    questions: list[Question]
    sample: range
    """The questions that are always put. The share of replies that stop is theirs."""
    is_short: bool
    progress: Progress

    @classmethod
    def of(cls, models: RunModels, examples: Examples, progress: Progress) -> Self:
        questions = [question_in(examples, number) for number in range(len(examples))]
        usual = np.quantile([len(question.reference) for question in questions], 0.9)
        is_short = bool(usual <= _SHORT_REPLY_TOKENS) and examples.store.summary.format != "text"
        most = MOST_LISTED if is_short else _LONG_REPLIES["cpu" if capabilities(models.device).is_cpu else "card"]
        return cls(models, examples, questions, range(0, len(examples), -(-len(examples) // most)), is_short, progress)

    def text(self, ids: list[int]) -> str:
        return self.models.renderer.reply_text(ids, self.models.stop_ids)

    def is_exact(self, number: int, reply: list[int]) -> bool:
        """Apart from white space at its ends, and only if it stopped."""
        wanted = self.text(self.questions[number].reference)
        return reply[-1] in self.models.stop_ids and self.text(reply).strip() == wanted.strip()

    def sit(self, base: bool, listed: Collection[int] | None = None) -> Sitting:
        """The `listed` questions are put as well. With none, and short replies, the worst are."""
        models, who, trained = (
            self.models,
            "the base model" if base else "the tuned model",
            self.examples.index["trained"],
        )
        with models.using(base) as model:
            scored, general_loss = self._score(model, f"Scoring {who}")
            losses = np.array([one.loss for one in scored]) / trained
            verdicts = [self._verdict(n, one.guesses) for n, one in enumerate(scored)] if self.is_short else []
            if listed is None:
                listed = sorted(range(len(verdicts)), key=lambda n: (bool(verdicts[n]), -losses[n]))[:MOST_LISTED]
            open_ones = (number for number, verdict in enumerate(verdicts) if verdict is None)
            replies = self._replies(model, {*self.sample, *listed, *open_ones}, f"Asking {who}")
        exact = [self.is_exact(n, replies[n]) if n in replies else bool(verdict) for n, verdict in enumerate(verdicts)]
        loss, is_chat = float(np.average(losses, weights=trained)), self.examples.store.summary.format != "text"
        scores = Scores(
            loss=loss if math.isfinite(loss) else None,
            exact_match=np.mean(exact) if self.is_short else None,
            stop_rate=np.mean([replies[number][-1] in models.stop_ids for number in self.sample]) if is_chat else None,
            general_loss=general_loss if math.isfinite(general_loss) else None,
        )
        return Sitting(scores, losses, replies)

    def _score(self, model: Any, activity: str) -> tuple[list[Scored], float]:
        """Each example, and the loss on general text."""
        models, count, size = self.models, len(self.examples), min(limit_of(model), 512)
        prose = np.array(models.renderer.text_ids(general_text()))
        general = [part[:size] for part in np.split(prose, range(size, len(prose) - 1, size))]
        rows = [*map(self.examples.tokens, range(count)), *zip(general, general, strict=True)]
        scored = score(model, models.spec, models.dtype, rows, partial(self.progress, activity))
        return scored[:count], sum(one.loss for one in scored[count:]) / sum(len(ids) - 1 for ids in general)

    def _verdict(self, number: int, guesses: list[int]) -> bool | None:
        """Whether the greedy reply is exact, where scoring has shown that already.

        The guesses are that reply, up to and with the first that leaves the reference. From there it is exact only
        if it is spelling the same text in other tokens.
        """
        reference, opening = self.questions[number].reference, []
        for guess, wanted in zip(guesses[len(guesses) - len(reference) :], reference, strict=True):
            opening.append(guess)
            if guess in self.models.stop_ids:
                return self.is_exact(number, opening)
            if guess != wanted:
                break
        decode = self.models.renderer.decode
        begun = _squeezed(decode(opening, skip_special=True)).rstrip("\N{REPLACEMENT CHARACTER}")
        texts = (self.text(reference), decode(reference, skip_special=True))  # Without the template's lead, and with.
        return None if any(_squeezed(text).startswith(begun) for text in texts) else False

    def _replies(self, model: Any, asked: set[int], activity: str) -> dict[int, list[int]]:
        """A reply has room for twice the longest reference."""
        wanted = min(_MOST_REPLY_TOKENS, 2 * max(len(question.reference) for question in self.questions) + 4)
        prompts, budget = {n: self.questions[n].prompt for n in asked}, 8 * self.models.spec.micro_batch_tokens
        return many_replies(model, prompts, self.models.stop_ids, wanted, budget, partial(self.progress, activity))


def _squeezed(text: str) -> str:
    return "".join(text.split())
