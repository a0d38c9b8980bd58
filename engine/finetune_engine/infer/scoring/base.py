"""A scorer judges a model's answers to one task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from finetune_engine.contract.evaluation import Metric
from finetune_engine.infer.answers import Answer

Answers = Mapping[int, Answer]
"""Answers by their example's index."""


class Scorer(ABC):
    """It is made with the references of all the examples, of which any may then be answered."""

    metric: ClassVar[Metric]
    """The task's main score, which is the mean of `row_score`."""

    @abstractmethod
    def row_score(self, index: int, answer: Answer) -> float:
        """Return how right one answer is, from 0 to 1."""

    def scores(self, answers: Answers) -> dict[str, object]:
        """Return the task's scores, under the names of the fields of `Scores`."""
        return {self.metric: sum(self.row_score(*item) for item in answers.items()) / len(answers)}
