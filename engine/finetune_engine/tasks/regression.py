"""A regression model gives each text, or each pair of texts, a number."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from finetune_engine.contract.errors import InputError
from finetune_engine.data import names
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.model.encoder.standalone import Floats, Head, Text
from finetune_engine.tasks.base import Answer, Answers, EvalCase, Scorer, TaskFacts
from finetune_engine.tasks.heads import HeadTask, Linear
from finetune_engine.tasks.label_checks import MAX_NUMERIC_LABELS
from finetune_engine.tasks.replies import Replies
from finetune_engine.util.units import plural

_NUMBER = re.compile(r"[-+]?(\d{1,18}([.,]\d+)?|\.\d+)([eE][-+]?[01]?\d)?")
_MIN_NUMERIC_SHARE = 0.9
_MIN_RATINGS = 3
_RIDGE_SCALE = 16


def number_in(reply: str) -> float | None:
    """Return the number that a reply is. A comma is a decimal one, unless it could as well group thousands."""
    reply = reply.strip()
    is_number = _NUMBER.fullmatch(reply) and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", reply)
    return float(reply.replace(",", ".")) if is_number else None


class Regression(HeadTask):
    tidies_replies = True

    def recognises(self, replies: Replies) -> bool:
        """Numbers that answer questions are no quantities, and whole ones in a column of labels are classes."""
        numbers = [number for reply in replies.sample if (number := number_in(reply)) is not None]
        if len(numbers) < _MIN_NUMERIC_SHARE * len(replies.sample):
            return False
        if names.mentions(replies.column, names.QUANTITY):
            return len(set(numbers)) >= _MIN_RATINGS
        fractions = {number for number in numbers if number % 1}
        is_answer = names.mentions(replies.column, names.RESPONSE - {"target"}) or not replies.column
        return len(fractions) > MAX_NUMERIC_LABELS and not is_answer

    def warnings(self, examples: Examples, replies: Replies, earlier: TaskFacts | None) -> Iterator[str]:
        rows = examples.of_sequences("row").tolist()
        *others, last = _numbers(replies.texts, rows) or [0]
        if (
            len(others) > MAX_NUMERIC_LABELS
            and last > 2 * max(others) > 0
            and math.isclose(last, sum(others), rel_tol=0.01)
        ):
            cause = f"Row {rows[-1]} holds the sum of the numbers above it, and would outweigh them all."
            raise InputError("The last row is a total", cause, "Remove that row.")
        yield from ()

    def gather_facts(self, facts: TaskFacts, train: Examples, renderer: Renderer) -> None:
        numbers = _numbers(Replies.of(train, renderer).texts, train.of_sequences("row").tolist())
        facts.commonest_reply = _as_reply(statistics.median(numbers))

    def tidied(self, facts: TaskFacts, text: str, reply: str) -> str:
        found = _NUMBER.search(reply)
        return _as_reply(number) if found and (number := number_in(found[0])) is not None else facts.commonest_reply

    def prediction(self, text: str, reply: str) -> str | float:
        return float(reply)

    def is_right(self, reference: str, reply: str) -> bool:
        return number_in(reference) == number_in(reply)

    def scorer(
        self, facts: TaskFacts, cases: Sequence[EvalCase], references: list[str], renderer: Renderer, notices: list[str]
    ) -> Scorer | None:
        _numbers(references, [case.row for case in cases])
        return self.scorer_of(facts, references)

    def scorer_of(self, facts: TaskFacts, references: Sequence[str]) -> Scorer:
        return NumberScorer(_numbers(references))

    def new_head(self, facts: TaskFacts, texts: Sequence[Text], references: Sequence[str]) -> Head:
        numbers = _numbers(references)
        return Head("number", bounds=(min(numbers), max(numbers)))

    def targets(self, head: Head, texts: Sequence[Text], references: Sequence[str]) -> Floats:
        return np.array(_numbers(references), np.float32)[:, None]

    def fit(self, head: Head, features: Any, targets: Floats, strength: float) -> Linear:
        from sklearn.linear_model import Ridge

        ridge = Ridge(alpha=_RIDGE_SCALE / strength).fit(features, targets[:, 0])
        return Linear(ridge.coef_[:, None], np.array([ridge.intercept_], np.float32))

    def fit_baseline(self, head: Head, features: Any, targets: Floats) -> Linear:
        return self.fit(head, features, targets, strength=_RIDGE_SCALE)

    def log_likelihoods(self, head: Head, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -((logits - targets)[:, 0] / _spread(head)).square() / 2

    def prior(self, head: Head, targets: Floats) -> tuple[Floats, float]:
        return targets.mean(0), float(targets.std()) / 4 or 1

    def calibrated(self, head: Head, logits: Floats, targets: Floats) -> tuple[Head, float]:
        return head, 1

    def reply_of(self, text: Text, prediction: Any) -> str:
        return _as_reply(float(f"{prediction:.5g}"))  # Later digits would depend on the batch.


class NumberScorer(Scorer):
    """A row's statistics are its reference and its answer."""

    metric = "spearman"
    allows_exact_match = False

    def __init__(self, references: Sequence[float]) -> None:
        self._references = references
        self._range = max(references) - min(references) or 1

    def row_score(self, index: int, answer: Answer) -> float:
        return max(0, 1 - abs(float(answer.text) - self._references[index]) / self._range)

    def statistics(self, answers: Answers) -> Any:
        return np.array([(self._references[index], float(answer.text)) for index, answer in answers.items()])

    def main_score(self, statistics: Any) -> float:
        from scipy.stats import rankdata

        return _correlation(rankdata(statistics, axis=0))

    def scores(self, answers: Answers) -> dict[str, object]:
        pairs = self.statistics(answers)
        error = abs(pairs[:, 0] - pairs[:, 1]).mean()
        return {"spearman": self.main_score(pairs), "pearson": _correlation(pairs), "mean_absolute_error": error}


def _correlation(pairs: Any) -> float:
    """Return Pearson's correlation of pairs [rows, 2], which counts as 0 if one side is constant."""
    return float(np.corrcoef(pairs.T)[0, 1]) if np.ptp(pairs, axis=0).all() else 0


def _numbers(replies: Sequence[str], rows: Sequence[int] = ()) -> list[float]:
    numbers = list(map(number_in, replies))
    if None in numbers:
        first = numbers.index(None)
        place = f", in row {rows[first]}" if rows else ""
        raise InputError(
            "Some replies are not numbers",
            f"That holds for {plural(numbers.count(None), 'row')}, such as '{replies[first][:60]}'{place}.",
            "Write them as plain numbers, or empty those cells. If they are labels, set task=classification.",
        )
    return [number for number in numbers if number is not None]


def _spread(head: Head) -> float:
    return (head.bounds[1] - head.bounds[0]) / 4 or 1


def _as_reply(number: float) -> str:
    return np.format_float_positional(number, trim="0")
