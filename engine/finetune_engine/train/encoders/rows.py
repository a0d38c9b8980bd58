"""The training rows as texts and targets, and the calibration and the score of any model's logits for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.errors import InputError
from finetune_engine.data.tokens.prepare import RunData
from finetune_engine.model.encoder.standalone import Floats, Head, Reading, Result, Text, log_odds
from finetune_engine.run_data import split
from finetune_engine.run_data.trained_rows import row_hashes
from finetune_engine.run_data.validation import FOLDS, PARTITIONS, ValidatedRow
from finetune_engine.tasks import head_task_named
from finetune_engine.tasks.base import Answer, Scorer, TaskFacts
from finetune_engine.tasks.heads import HeadTask, Linear, fit_classes, with_layer
from finetune_engine.tasks.replies import labels_of, prompts_of
from finetune_engine.util.units import plural

Mask = NDArray[np.bool_]


def validated_rows(data: RunData) -> list[ValidatedRow]:
    """Return the training rows, not yet answered. Near duplicates share a partition, and so a fold."""
    train, renderer, spec = data.train, data.source.renderer, data.source.spec
    references = labels_of(train, renderer)
    groups = split.near_duplicate_groups(train) if spec.eval_grouping == "similar" else train.index["group"]
    if (count := len(np.unique(groups))) < PARTITIONS:
        found = plural(count, "such text")
        cause = f"It takes {PARTITIONS} different texts to validate an encoder, and the data has {found}."
        raise InputError("Too few examples", cause, "Add some. If they differ in little, set eval_grouping=identical.")
    partitions = split.stratified_partitions(groups, references, PARTITIONS, spec.seed)
    names = train.store.summary.table_names
    columns = (train.of_sequences("row"), train.of_sequences("table"), row_hashes(train), partitions)
    prompts = prompts_of(train, renderer, range(len(train)))
    return [
        ValidatedRow(
            row=row,
            table=table,
            file=names[table] if len(names) > 1 else None,
            prompt=prompt,
            reference=reference,
            row_hash=row_hash,
            partition=partition,
        )
        for prompt, reference, row, table, row_hash, partition in zip(
            prompts, references, *(one.tolist() for one in columns), strict=True
        )
    ]


@dataclass(frozen=True)
class Rows:
    facts: TaskFacts
    head: Head
    """It has no weights."""
    texts: Sequence[Text]
    references: list[str]
    partitions: NDArray[np.intp]
    """Shape [rows]."""

    @classmethod
    def of(cls, facts: TaskFacts, rows: list[ValidatedRow]) -> Self:
        texts, references = [facts.encoder_input(row.prompt) for row in rows], [row.reference for row in rows]
        head = head_task_named(facts.task).new_head(facts, texts, references)
        return cls(facts, head, texts, references, np.array([row.partition for row in rows]))

    @cached_property
    def task(self) -> HeadTask:
        return head_task_named(self.facts.task)

    @cached_property
    def targets(self) -> Floats:
        """Shape [rows or words, columns]."""
        return self.task.targets(self.head, self.texts, self.references)

    @cached_property
    def owners(self) -> NDArray[np.intp]:
        """The row that each target belongs to."""
        return np.repeat(np.arange(len(self.texts)), self.head.logit_counts(self.texts))

    @cached_property
    def scorer(self) -> Scorer:
        return self.task.scorer_of(self.facts, self.references)

    def select(self, chosen: Mask) -> Self:
        indices = np.flatnonzero(chosen).tolist()
        texts, references = [self.texts[index] for index in indices], [self.references[index] for index in indices]
        return replace(self, texts=texts, references=references, partitions=self.partitions[chosen])

    def reading(self, own: Reading) -> Reading:
        """Return how an encoder must read these rows, given how it reads whole texts."""
        if not self.head.word_pattern:
            return own
        return replace(own, pooling="words", normalises=False, word_pattern=self.head.word_pattern)

    def score(self, answers: list[Answer]) -> float:
        return self.scorer.main_score(self.scorer.statistics(dict(enumerate(answers))))

    def calibrated(self, layer: Linear, logits: Floats) -> Head:
        """Return the finished head of a layer, given the logits of models that did not train on these rows."""
        head, factor = self._calibration(logits)
        return with_layer(head, Linear(factor * layer.weight, factor * layer.bias))

    def out_of_fold_results(self, logits: Floats) -> list[Result]:
        """Return each row's result, under thresholds and a calibration that were fitted without it."""
        folds = np.arange(len(self.texts)) % min(FOLDS, len(self.texts))
        results: dict[int, Result] = {}
        for fold in np.unique(folds):
            is_own = folds == fold
            others = ~is_own if len(self.texts) > 1 else is_own
            head, factor = self.select(others)._calibration(logits[others[self.owners]])
            own = head.decide(self.select(is_own).texts, factor * logits[is_own[self.owners]])
            results.update(zip(np.flatnonzero(is_own).tolist(), own, strict=True))
        return [results[index] for index in range(len(results))]

    def _calibration(self, logits: Floats) -> tuple[Head, float]:
        """A prediction of several parts also needs a line that calibrates the product of their probabilities."""
        from sklearn.linear_model import LogisticRegression

        head, factor = self.task.calibrated(self.head, logits, self.targets)
        if not (self.facts.info.has_label_sets or self.facts.info.tags_words):
            return head, factor
        results = head.decide(self.texts, factor * logits)
        replies = [answer.text for answer in self.task.answers(self.texts, results)]
        is_right = np.array(list(map(self.task.is_right, self.references, replies)), np.intp)
        if is_right.min() == is_right.max():
            return head, factor
        odds = log_odds(np.array([[result.confidence] for result in results]))
        weight, bias = fit_classes(LogisticRegression(), odds, is_right, 2)
        return replace(head, confidence_line=(float(weight[0, 1]), float(bias[1]))), factor
