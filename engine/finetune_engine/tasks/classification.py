"""A classifier gives each text one of the labels in its training data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from finetune_engine.contract.evaluation import ClassScore, Confusion
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.model.encoder.standalone import Floats, Head, Text
from finetune_engine.tasks.base import Answer, Answers, EvalCase, Scorer, TaskFacts
from finetune_engine.tasks.confidence import confidence_scores
from finetune_engine.tasks.heads import SoftmaxTask, name_as_text
from finetune_engine.tasks.label_checks import MAX_LABELS, label_warnings, look_like_labels
from finetune_engine.tasks.replies import Replies, reply_text, reply_tokens
from finetune_engine.util.statistics import interval_of

_MAX_LABEL_CHARS = 100
_MANY_LABELS = 10
_MAX_CLASS_WEIGHT = 4


class Classification(SoftmaxTask):
    def recognises(self, replies: Replies) -> bool:
        return _are_labels(replies) and len(replies.counts) <= MAX_LABELS

    def doubts(self, replies: Replies) -> list[str]:
        if not _are_labels(replies) or (count := len(replies.counts)) <= MAX_LABELS:
            return []
        return [
            f"The replies look like {count:,} labels, and a classifier may have {MAX_LABELS:,}. So they are trained "
            "as chat: a reply is not held to the labels, and has no confidence. For a classifier, merge the rare ones."
        ]

    def warnings(self, examples: Examples, replies: Replies, earlier: TaskFacts | None) -> Iterator[str]:
        yield from label_warnings(examples, replies)
        if earlier and (absent := earlier.labels.difference(replies.counts)):
            yield (
                f"This data lacks {len(absent):,} of the earlier run's {len(earlier.labels):,} labels, which the model "
                "may forget. To keep them, add that run's data as another source."
            )

    def label_counts(self, replies: Replies) -> Counter[str]:
        return replies.counts

    def gather_facts(self, facts: TaskFacts, train: Examples, renderer: Renderer) -> None:
        replies = set(reply_tokens(train, range(len(train))))
        distinct = sorted({tuple(renderer.answer_ids(list(tokens))) for tokens in replies})
        facts.label_tokens = [(reply_text(tokens, renderer), list(tokens)) for tokens in distinct]

    def scorer(
        self, facts: TaskFacts, cases: Sequence[EvalCase], references: list[str], renderer: Renderer, notices: list[str]
    ) -> Scorer | None:
        references = [reference.strip() for reference in references]
        labels = facts.labels
        if unknown := sum(reference not in labels for reference in references):
            notices.append(f"{unknown:,} of the references are labels that were not trained on, and count as wrong.")
        return self.scorer_of(facts, references)

    def scorer_of(self, facts: TaskFacts, references: Sequence[str]) -> Scorer:
        return ClassificationScorer(references, facts.labels)

    def new_head(self, facts: TaskFacts, texts: Sequence[Text], references: Sequence[str]) -> Head:
        return Head("label", sorted(facts.labels.union(references)))

    def targets(self, head: Head, texts: Sequence[Text], references: Sequence[str]) -> Floats:
        indices = {label: index for index, label in enumerate(head.labels)}
        return np.array([[indices[reference]] for reference in references], np.float32)

    def class_weights(self, counts: Floats) -> Floats:
        """Regularisation starves the small ones among many classes. Among a few, their shares are worth learning."""
        if len(counts) < _MANY_LABELS:
            return super().class_weights(counts)
        return np.asarray(counts.mean() / counts.clip(min=1)).clip(1 / _MAX_CLASS_WEIGHT, _MAX_CLASS_WEIGHT)

    def name_examples(self, head: Head) -> list[tuple[str, str]]:
        return [(text, label) for label in head.labels if (text := name_as_text(label))]

    def reply_of(self, text: Text, prediction: Any) -> str:
        return str(prediction)


def _are_labels(replies: Replies) -> bool:
    are_short = all(len(reply) <= _MAX_LABEL_CHARS and "\n" not in reply for reply in replies.sample)
    return are_short and not replies.are_json and look_like_labels(replies.counts, replies.has_label_column)


class ClassificationScorer(Scorer):
    metric = "accuracy"

    def __init__(self, references: Sequence[str], labels: set[str]) -> None:
        self._labels = labels
        self._references = references

    def row_score(self, index: int, answer: Answer) -> float:
        return answer.text == self._references[index]

    def scores(self, answers: Answers) -> dict[str, object]:
        from sklearn.metrics import precision_recall_fscore_support  # It is slow to import, and only scores need it.

        references = [self._references[index] for index in answers]
        predictions = [answer.text for answer in answers.values()]
        is_right = np.array([self.row_score(*item) for item in answers.items()])
        labels = sorted({*references, *predictions})
        precisions, recalls, f1_scores, supports = precision_recall_fscore_support(
            references, predictions, labels=labels, zero_division=0
        )
        confusions = Counter(pair for pair in zip(references, predictions, strict=True) if pair[0] != pair[1])
        return {
            "accuracy": is_right.mean(),
            "accuracy_interval": interval_of(is_right, is_loss=False),
            "macro_f1": f1_scores.mean(),
            "per_class": [
                ClassScore(label=label, support=support, precision=precision, recall=recall)
                for label, support, precision, recall in zip(labels, supports, precisions, recalls, strict=True)
            ],
            "confusions": [
                Confusion(label=label, predicted=predicted, count=count)
                for (label, predicted), count in confusions.most_common()
            ],
        } | confidence_scores(self, answers)

    def free_reply_scores(self, replies: Sequence[Answer]) -> dict[str, object]:
        return {"invented_labels": np.mean([reply.text.strip() not in self._labels for reply in replies])}
