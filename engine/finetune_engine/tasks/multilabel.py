"""A multi-label model gives each text all the labels that apply, which may be none."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune_engine.data.annotations import LABEL_SEPARATOR, as_reply, labels_in
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.model.encoder.standalone import Floats, Head, Text, log_odds
from finetune_engine.tasks.base import EvalCase, Scorer, TaskFacts
from finetune_engine.tasks.heads import HeadTask, Linear, fit_classes, name_as_text
from finetune_engine.tasks.label_checks import MAX_LABELS, look_like_labels
from finetune_engine.tasks.replies import Replies
from finetune_engine.tasks.set_scorer import SetScorer

_MAX_REPLY_CHARS = 500
_NUMBER = re.compile(r"[-+$€£]?\d+(,\d+)+(\.\d+)?")
_THRESHOLDS = log_odds(np.linspace(0.04, 0.7, 34))
_EXAMPLES_FOR_OWN_THRESHOLD = 30
"""A label with this many examples has as much say in its threshold as all the labels together."""
_MAX_POSITIVE_WEIGHT = 12


class Multilabel(HeadTask):
    tidies_replies = True

    def recognises(self, replies: Replies) -> bool:
        """All the replies are read only if the sample's could be lists of labels."""
        sample = replies.sample
        are_lists = all(reply.startswith("[") for reply in sample)
        if not (are_lists or any(map(LABEL_SEPARATOR.search, sample))):
            return False
        if any(len(reply) > _MAX_REPLY_CHARS or "{" in reply or "[" in reply[1:] for reply in sample):
            return False
        if not replies.has_label_column and all(_NUMBER.fullmatch(one) or one.isdecimal() for one in sample):
            return False
        counts = self.label_counts(replies)
        if len(counts) > MAX_LABELS or not look_like_labels(counts, replies.has_label_column):
            return False
        parts = (LABEL_SEPARATOR.split(reply) for reply in replies.counts)
        return are_lists or _combine_freely([list(map(str.strip, own)) for own in parts])

    def label_counts(self, replies: Replies) -> Counter[str]:
        counts: Counter[str] = Counter()
        for reply, count in replies.counts.items():
            counts.update(dict.fromkeys(labels_in(reply), count))
        return counts

    def gather_facts(self, facts: TaskFacts, train: Examples, renderer: Renderer) -> None:
        facts.label_names = sorted(self.label_counts(Replies.of(train, renderer)))

    def tidied(self, facts: TaskFacts, text: str, reply: str) -> str:
        return as_reply(sorted(facts.labels.intersection(labels_in(reply))))

    def is_right(self, reference: str, reply: str) -> bool:
        return labels_in(reference) == labels_in(reply)

    def scorer(
        self, facts: TaskFacts, cases: Sequence[EvalCase], references: list[str], renderer: Renderer, notices: list[str]
    ) -> Scorer | None:
        if unknown := sum(not facts.labels.issuperset(labels_in(reference)) for reference in references):
            notices.append(
                f"{unknown:,} of the references have labels that were not trained on, which count as missed."
            )
        return self.scorer_of(facts, references)

    def scorer_of(self, facts: TaskFacts, references: Sequence[str]) -> Scorer:
        return LabelSetScorer(references, facts.labels)

    def new_head(self, facts: TaskFacts, texts: Sequence[Text], references: Sequence[str]) -> Head:
        return Head("labels", sorted(facts.labels), thresholds=[0] * len(facts.labels))

    def targets(self, head: Head, texts: Sequence[Text], references: Sequence[str]) -> Floats:
        columns = {label: column for column, label in enumerate(head.labels)}
        targets = np.zeros((len(references), len(columns)), np.float32)
        for row, reference in enumerate(references):
            targets[row, [columns[label] for label in labels_in(reference) if label in columns]] = 1
        return targets

    def fit(self, head: Head, features: Floats, targets: Floats, strength: float) -> Linear:
        from sklearn.linear_model import LogisticRegression

        return _fit_each(LogisticRegression(C=strength), features, targets)

    def fit_baseline(self, head: Head, features: Any, targets: Floats) -> Linear:
        from sklearn.svm import LinearSVC

        return _fit_each(LinearSVC(C=0.1, class_weight="balanced", random_state=0), features, targets)

    def log_likelihoods(self, head: Head, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)

    def training_log_likelihoods(
        self, head: Head, logits: torch.Tensor, targets: torch.Tensor, prior: torch.Tensor
    ) -> torch.Tensor:
        """A rare label's examples count for more. Its logit is raised to match, so the model's own stays calibrated."""
        weights = (-prior / 2).exp().clamp(1, _MAX_POSITIVE_WEIGHT)
        return -torch.nn.functional.binary_cross_entropy_with_logits(
            logits + weights.log(), targets, pos_weight=weights, reduction="none"
        ).sum(1)

    def prior(self, head: Head, targets: Floats) -> tuple[Floats, float]:
        return log_odds((targets.sum(0) + 0.5) / (len(targets) + 1)).astype(np.float32), 1

    def calibrated(self, head: Head, logits: Floats, targets: Floats) -> tuple[Head, float]:
        """Each threshold maximises a blend of its label's F1 and the macro-F1, so a rare label's does not overfit."""
        head, factor = super().calibrated(head, logits, targets)
        positives = targets.sum(0)
        given = (factor * logits >= threshold for threshold in _THRESHOLDS)
        f1_scores = np.array([2 * (one * targets).sum(0) / (one.sum(0) + positives).clip(min=1) for one in given])
        own_share = positives / (positives + _EXAMPLES_FOR_OWN_THRESHOLD)
        blend = own_share * f1_scores + (1 - own_share) * f1_scores.mean(1, keepdims=True)
        # The best stretch of thresholds is a safer choice than the best single one.
        places = np.arange(len(_THRESHOLDS))
        nearness = np.exp(-(((places[:, None] - places) / 3) ** 2))
        smoothed = nearness @ blend / nearness.sum(1, keepdims=True) - 1e-6 * abs(_THRESHOLDS)[:, None]
        return replace(head, thresholds=_THRESHOLDS[smoothed.argmax(0)].tolist()), factor

    def name_examples(self, head: Head) -> list[tuple[str, str]]:
        return [(text, as_reply([label])) for label in head.labels if (text := name_as_text(label))]

    def reply_of(self, text: Text, prediction: Any) -> str:
        return as_reply(prediction)


class LabelSetScorer(SetScorer):
    metric = "macro_f1"

    def items(self, reply: str) -> Iterable[tuple[str, object]]:
        return ((label, None) for label in labels_in(reply))

    def main_score(self, statistics: Any) -> float:
        return self.macro_f1(statistics)


def _fit_each(estimator: Any, features: Any, targets: Floats) -> Linear:
    layers = [fit_classes(estimator, features, column.astype(np.intp), 2) for column in targets.T]
    weights, biases = zip(*((weight[:, 1], bias[1] - bias[0]) for weight, bias in layers), strict=True)
    return Linear(np.stack(weights, axis=1), np.array(biases))


def _combine_freely(sets: list[list[str]]) -> bool:
    """Return whether tags recur in other company and in other places, as the parts of "Paris, France" do not."""
    company = Counter(tag for tags in sets for tag in set(tags))
    several = [tags for tags in sets if len(tags) > 1]
    recombined = sum(all(company[tag] > 1 for tag in tags) for tags in several)
    places = {(tag, index) for tags in sets for index, tag in enumerate(tags)}
    return 2 * recombined >= len(several) and len(places) > len(company)
