"""The interface of a task that a linear head can do, and the fitting that several such tasks share."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_engine.data.formats.columns import UNSPACED_LETTERS
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.model.encoder.standalone import Floats, Head, Result, Text
from finetune_engine.tasks.base import Answer, EvalCase, Scorer, Task, TaskFacts

NEVER = -30.0
"""The logit of a label that no fitted row has."""
_MAX_WHITENED_FEATURES = 2048
_SHRINKAGE = 0.85
_TEMPERATURES = np.geomspace(0.25, 4, 41)
_PRIOR_DEVIATION = 0.5
_TERM = rf"[{UNSPACED_LETTERS}]|\w+|[^\w\s]"
"""In a script without spaces, each character counts as a word."""


class Linear(NamedTuple):
    weight: Floats
    """Shape [features, logits]."""
    bias: Floats

    def __call__(self, features: Any) -> Floats:
        return np.asarray(features @ self.weight + self.bias, np.float32)


class HeadTask(Task, ABC):
    """A task that encoders can do too.

    Its targets are [rows, columns] and its logits [rows, logits], where a row is a text or, for spans, a word.
    """

    @abstractmethod
    def scorer_of(self, facts: TaskFacts, references: Sequence[str]) -> Scorer:
        """Return the scorer of these references. It needs nothing else of their rows."""

    def scorer(
        self, facts: TaskFacts, cases: Sequence[EvalCase], references: list[str], renderer: Renderer, notices: list[str]
    ) -> Scorer | None:
        return self.scorer_of(facts, references)

    @abstractmethod
    def new_head(self, facts: TaskFacts, texts: Sequence[Text], references: Sequence[str]) -> Head:
        """Return the head for this training data, without weights."""

    @abstractmethod
    def targets(self, head: Head, texts: Sequence[Text], references: Sequence[str]) -> Floats:
        """Return the references as numbers."""

    @abstractmethod
    def fit(self, head: Head, features: Floats, targets: Floats, strength: float) -> Linear:
        """Fit a linear layer to centred features. A greater `strength` regularises less, as scikit-learn's C does."""

    @abstractmethod
    def fit_baseline(self, head: Head, features: Any, targets: Floats) -> Linear:
        """Fit the usual linear model to sparse TF-IDF features."""

    @abstractmethod
    def log_likelihoods(self, head: Head, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return how likely the logits make each target. Shape [rows]."""

    @abstractmethod
    def prior(self, head: Head, targets: Floats) -> tuple[Floats, float]:
        """Return the logits of a model that ignores the text, and the size of a typical change to one."""

    @abstractmethod
    def reply_of(self, text: Text, prediction: Any) -> str:
        """Return a head's prediction as the reply that a language model would give."""

    def training_log_likelihoods(
        self, head: Head, logits: torch.Tensor, targets: torch.Tensor, prior: torch.Tensor
    ) -> torch.Tensor:
        """Return what fine-tuning maximises, which may weigh the targets by their `prior`. Shape [rows]."""
        return self.log_likelihoods(head, logits, targets)

    def calibrated(self, head: Head, logits: Floats, targets: Floats) -> tuple[Head, float]:
        """Return the head with its thresholds, and the factor that calibrates it, given logits of unseen rows."""
        tensors = torch.from_numpy(logits), torch.from_numpy(targets)

        def penalised_loss(factor: float) -> float:
            likelihoods = self.log_likelihoods(head, factor * tensors[0], tensors[1]).clamp(min=NEVER / 3)
            return float(-likelihoods.sum() + (np.log(factor) / _PRIOR_DEVIATION) ** 2 / 2)

        return head, min(_TEMPERATURES.tolist(), key=penalised_loss)

    def name_examples(self, head: Head) -> list[tuple[str, str]]:
        """Return texts that are made of the labels' names, each with its reply."""
        return []

    def baseline_features(self, head: Head, train: Sequence[Text], test: Sequence[Text]) -> tuple[Any, Any]:
        """Return the TF-IDF of the words and word pairs in both sets of texts, as sparse matrices."""
        from scipy.sparse import hstack
        from sklearn.feature_extraction.text import TfidfVectorizer

        vectorizer = TfidfVectorizer(token_pattern=_TERM, ngram_range=(1, 2), sublinear_tf=True, max_features=50_000)
        vectorizer.fit([one for text in train for one in ([text] if isinstance(text, str) else text)])

        def features(texts: Sequence[Text]) -> Any:
            if isinstance(texts[0], str):
                return vectorizer.transform(texts)
            first, second = (vectorizer.transform([pair[side] for pair in texts]) for side in (0, 1))
            shared = first.multiply(second)
            return hstack([np.asarray(shared.sum(1)), shared, abs(first - second), first, second], "csr")

        return features(train), features(test)

    def answers(self, texts: Sequence[Text], results: Sequence[Result]) -> list[Answer]:
        return [
            Answer(
                self.reply_of(text, one.prediction), True, None if one.confidence is None else round(one.confidence, 4)
            )
            for text, one in zip(texts, results, strict=True)
        ]

    def baseline_answers(
        self, facts: TaskFacts, train: Sequence[Text], references: Sequence[str], test: Sequence[Text]
    ) -> list[Answer]:
        """Return the answers of TF-IDF with a linear model."""
        head = self.new_head(facts, train, references)
        fitted, asked = self.baseline_features(head, train, test)
        logits = self.fit_baseline(head, fitted, self.targets(head, train, references))(asked)
        return [answer._replace(confidence=None) for answer in self.answers(test, head.decide(test, logits))]


class SoftmaxTask(HeadTask):
    """Each text or word has one label. Its targets are the labels' indices [rows, 1]."""

    def class_weights(self, counts: Floats) -> Floats:
        return np.ones_like(counts)

    def fit(self, head: Head, features: Floats, targets: Floats, strength: float) -> Linear:
        from sklearn.linear_model import LogisticRegression

        classes = targets[:, 0].astype(np.intp)
        weights = self.class_weights(np.bincount(classes).astype(np.float32))[classes]
        regression = LogisticRegression(C=strength, max_iter=200)
        if features.shape[1] > _MAX_WHITENED_FEATURES:
            return fit_classes(regression, features, classes, len(head.labels), weights)
        whitening = _whitening(features, classes)
        weight, bias = fit_classes(regression, features @ whitening, classes, len(head.labels), weights)
        return Linear(whitening @ weight, bias)

    def fit_baseline(self, head: Head, features: Any, targets: Floats) -> Linear:
        from sklearn.svm import LinearSVC

        return fit_classes(LinearSVC(random_state=0), features, targets[:, 0].astype(np.intp), len(head.labels))

    def log_likelihoods(self, head: Head, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.cross_entropy(logits, targets[:, 0].long(), reduction="none")

    def prior(self, head: Head, targets: Floats) -> tuple[Floats, float]:
        counts = np.bincount(targets[:, 0].astype(np.intp), minlength=len(head.labels)) + 1
        return np.log(counts / counts.sum()).astype(np.float32), 1


def fit_classes(estimator: Any, features: Any, classes: Any, count: int, weights: Floats | None = None) -> Linear:
    """Fit one of scikit-learn's linear classifiers, and return a layer with a logit for each of `count` classes."""
    from sklearn.exceptions import ConvergenceWarning

    layer = Linear(np.zeros((features.shape[1], count), np.float32), np.full(count, NEVER, np.float32))
    present = np.unique(classes)
    layer.bias[present] = 0
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            estimator.fit(features, classes, sample_weight=weights)
        fitted = present[-len(estimator.coef_) :]  # Of two classes, only the second has weights.
        layer.weight[:, fitted], layer.bias[fitted] = estimator.coef_.T, estimator.intercept_
    return layer


def _whitening(features: Floats, classes: Any) -> Floats:
    """Return the matrix that shrinks the directions in which the texts of one class differ. Shape [features, features].

    This is within-class covariance normalisation (Hatch et al. 2006).
    """
    from scipy.sparse import csr_array

    members = csr_array((np.ones(len(classes), np.float32), (classes, np.arange(len(classes)))))
    deviations = (
        features - ((members @ features) / np.bincount(classes).clip(min=1)[:, None].astype(np.float32))[classes]
    )
    variances, directions = np.linalg.eigh(deviations.T @ deviations)
    whitening = directions / np.sqrt((1 - _SHRINKAGE) * variances.clip(min=0) + _SHRINKAGE * variances.mean() + 1e-6)
    sample = features[:: 1 + len(features) // 2000] @ whitening
    return np.asarray(whitening / max(1e-6, np.sqrt((sample**2).sum(1).mean())), np.float32)


def name_as_text(label: str) -> str | None:
    """Return a label such as "cardArrival" or "card_arrival" as words, or None if it is only a code."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_/-]+", " ", label).strip()
    return words if re.search(r"[^\W\d]{2}", words) and not re.search(r"\d", words) else None


def with_layer(head: Head, layer: Linear) -> Head:
    return replace(head, weight=layer.weight.astype(np.float32), bias=layer.bias.astype(np.float32))
