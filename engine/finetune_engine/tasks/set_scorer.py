"""Scores replies that are sets, of labels or of spans, by precision and recall."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from finetune_engine.contract.evaluation import ClassScore
from finetune_engine.tasks.base import Answer, Answers, Scorer
from finetune_engine.tasks.confidence import confidence_scores


class SetScorer(Scorer):
    """A row's statistics are [3, labels]: its numbers of right items, of given items, and of the reference's."""

    allows_exact_match = False

    def __init__(self, references: Sequence[str], labels: Collection[str]) -> None:
        self._references = [set(self.items(reference)) for reference in references]
        self._labels = sorted({*labels, *(label for items in self._references for label, _ in items)})

    @abstractmethod
    def items(self, reply: str) -> Iterable[tuple[str, object]]:
        """Return each of a reply's items as its label, and whatever else must match."""

    def row_score(self, index: int, answer: Answer) -> float:
        given, wanted = set(self.items(answer.text)), self._references[index]
        return 2 * len(given & wanted) / (len(given) + len(wanted)) if given or wanted else 1

    def statistics(self, answers: Answers) -> Any:
        columns = {label: column for column, label in enumerate(self._labels)}
        counts = np.zeros((len(answers), 3, len(columns)), np.int16)
        for row, (index, answer) in enumerate(answers.items()):
            given, wanted = set(self.items(answer.text)), self._references[index]
            for kind, items in enumerate((given & wanted, given, wanted)):
                for label, _ in items:
                    counts[row, kind, columns[label]] += 1
        return counts

    def micro_f1(self, statistics: Any) -> float:
        right, given, wanted = statistics.sum((0, 2))
        return float(2 * right / max(1, given + wanted))

    def macro_f1(self, statistics: Any) -> float:
        """It is the mean over the labels that a reference or a reply has."""
        right, given, wanted = statistics.sum(0)
        return float((2 * right / (given + wanted).clip(min=1)).sum() / max(1, np.count_nonzero(given + wanted)))

    def scores(self, answers: Answers) -> dict[str, object]:
        statistics = self.statistics(answers)
        per_class = [
            ClassScore(label=label, support=wanted, precision=right / max(1, given), recall=right / max(1, wanted))
            for label, right, given, wanted in zip(self._labels, *statistics.sum(0).tolist(), strict=True)
            if given or wanted
        ]
        return {
            "macro_f1": self.macro_f1(statistics),
            "micro_f1": self.micro_f1(statistics),
            self.metric: self.main_score(statistics),
            "exact_match": np.mean([self.row_score(*item) == 1 for item in answers.items()]),
            "per_class": per_class,
        } | confidence_scores(self, answers)
