"""Scores how far the confidences can be relied on."""

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.evaluation import ConfidenceThreshold, Unattended
from finetune_engine.tasks.base import Answers, Scorer

_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_CALIBRATION_BINS = 10
_WANTED_ACCURACIES = (0.95, 0.99)


def confidence_scores(scorer: Scorer, answers: Answers) -> dict[str, object]:
    """Return the scores of the answers' confidences, if they have any. An answer counts only if it is wholly right."""
    if all(answer.confidence is None for answer in answers.values()):
        return {}
    is_right = np.array([scorer.row_score(*item) == 1 for item in answers.items()])
    confidences = np.nan_to_num([answer.confidence or 0 for answer in answers.values()])
    return {
        "by_confidence": [_at_threshold(threshold, is_right[confidences >= threshold]) for threshold in _THRESHOLDS],
        "unattended": [unattended(confidences, is_right, accuracy) for accuracy in _WANTED_ACCURACIES],
        "calibration_error": expected_calibration_error(confidences, is_right),
    }


def _at_threshold(threshold: float, is_right: NDArray[np.bool_]) -> ConfidenceThreshold:
    accuracy = float(is_right.mean()) if len(is_right) else None
    return ConfidenceThreshold(confidence=threshold, rows=len(is_right), accuracy=accuracy)


def unattended(confidences: NDArray[np.float64], is_right: NDArray[np.bool_], accuracy: float) -> Unattended:
    """Return the lowest threshold above which the rows have this accuracy. Both arrays are [rows].

    It must keep enough rows for one mistake to be allowed, since fewer cannot show that accuracy.
    """
    negated, places = np.unique(-confidences, return_inverse=True)
    kept, right = np.bincount(places).cumsum(), np.bincount(places, is_right).cumsum()
    (enough,) = np.nonzero((right >= accuracy * kept) & (kept >= round(1 / (1 - accuracy))))
    if not len(enough):
        return Unattended(accuracy=accuracy, share=0, confidence=None)
    return Unattended(accuracy=accuracy, share=kept[enough[-1]] / len(confidences), confidence=-negated[enough[-1]])


def expected_calibration_error(confidences: NDArray[np.float64], is_right: NDArray[np.bool_]) -> float:
    """Return the gap between confidence and accuracy in bins of confidence, weighted by rows. Both are [rows]."""
    bins = np.minimum((confidences * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins))
