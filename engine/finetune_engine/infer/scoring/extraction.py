"""The scores of an extractor, whose replies are JSON."""

from collections import Counter
from collections.abc import Sequence

from finetune_engine.data.json_fields import field_outcomes, fields_in, share_of_right_fields
from finetune_engine.infer.answers import Answer
from finetune_engine.infer.scoring.base import Answers, Scorer

_MAX_LISTED_FIELDS = 100


class ExtractionScorer(Scorer):
    """A row's score is the share of its fields that are right. A field that only the reply has is wrong."""

    metric = "mean_field_accuracy"

    def __init__(self, references: Sequence[str]) -> None:
        self._references = references

    def row_score(self, index: int, answer: Answer) -> float:
        return share_of_right_fields(self._references[index], answer.text)

    def scores(self, answers: Answers) -> dict[str, object]:
        rows: Counter[str] = Counter()
        right: Counter[str] = Counter()
        for index, answer in answers.items():
            outcomes = field_outcomes(self._references[index], answer.text)
            rows.update(outcomes.keys())
            right.update(field for field, is_right in outcomes.items() if is_right)
        in_references = Counter(field for index in answers for field in fields_in(self._references[index]))
        fields = [field for field, _ in in_references.most_common(_MAX_LISTED_FIELDS)]
        return super().scores(answers) | {
            "field_accuracy": {field: right[field] / rows[field] for field in fields},
            "field_rows": {field: rows[field] for field in fields},
        }
