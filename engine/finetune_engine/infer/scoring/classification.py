"""The scores of a classifier."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from finetune_engine.contract.evaluation import ClassScore, ConfidenceThreshold, Confusion
from finetune_engine.infer.answers import Answer
from finetune_engine.infer.scoring.base import Answers, Scorer

_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_CALIBRATION_BINS = 10


class ClassificationScorer(Scorer):
    metric = "accuracy"

    def __init__(self, references: Sequence[str]) -> None:
        self._references = references

    def row_score(self, index: int, answer: Answer) -> float:
        return answer.text == self._references[index]

    def scores(self, answers: Answers) -> dict[str, object]:
        references = [self._references[index] for index in answers]
        predictions = [answer.text for answer in answers.values()]
        is_right = np.array([self.row_score(*item) for item in answers.items()])
        confidences = np.nan_to_num([answer.confidence or 0 for answer in answers.values()])
        labels = sorted({*references, *predictions})
        precisions, recalls, f1_scores, supports = precision_recall_fscore_support(
            references, predictions, labels=labels, zero_division=0
        )
        confusions = Counter(pair for pair in zip(references, predictions, strict=True) if pair[0] != pair[1])
        return {
            "accuracy": is_right.mean(),
            "accuracy_interval": tuple(binomtest(int(is_right.sum()), len(is_right)).proportion_ci(method="wilson")),
            "macro_f1": f1_scores.mean(),
            "per_class": [
                ClassScore(label=label, support=support, precision=precision, recall=recall)
                for label, support, precision, recall in zip(labels, supports, precisions, recalls, strict=True)
            ],
            "confusions": [
                Confusion(label=label, predicted=predicted, count=count)
                for (label, predicted), count in confusions.most_common()
            ],
            "by_confidence": [
                _at_threshold(threshold, is_right[confidences >= threshold]) for threshold in _THRESHOLDS
            ],
            "calibration_error": expected_calibration_error(confidences, is_right),
        }


def _at_threshold(threshold: float, is_right: NDArray[np.bool_]) -> ConfidenceThreshold:
    accuracy = float(is_right.mean()) if len(is_right) else None
    return ConfidenceThreshold(confidence=threshold, rows=len(is_right), accuracy=accuracy)


def expected_calibration_error(confidences: NDArray[np.float64], is_right: NDArray[np.bool_]) -> float:
    """Return the gap between confidence and accuracy in bins of confidence, weighted by rows. Both are [rows]."""
    bins = np.minimum((confidences * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins))
