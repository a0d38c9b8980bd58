"""The scores of an extractor, whose replies are JSON."""

from collections import Counter
from collections.abc import Sequence

from pydantic import JsonValue

from finetune_engine.data.replies import json_in
from finetune_engine.infer.answers import Answer
from finetune_engine.infer.scoring.base import Answers, Scorer

_WHOLE_VALUE = "(whole value)"
_MAX_LISTED_FIELDS = 100


class ExtractionScorer(Scorer):
    """A row's score is the share of its fields that are right. A field that only the reply has is wrong."""

    metric = "mean_field_accuracy"

    def __init__(self, references: Sequence[str]) -> None:
        self._references = list(map(_fields_in, references))

    def row_score(self, index: int, answer: Answer) -> float:
        outcomes = self._outcomes(index, answer)
        return sum(outcomes.values()) / len(outcomes) if outcomes else float(json_in(answer.text) is not None)

    def scores(self, answers: Answers) -> dict[str, object]:
        rows: Counter[str] = Counter()
        right: Counter[str] = Counter()
        for index, answer in answers.items():
            outcomes = self._outcomes(index, answer)
            rows.update(outcomes.keys())
            right.update(field for field, is_right in outcomes.items() if is_right)
        in_references = Counter(field for index in answers for field in self._references[index])
        fields = [field for field, _ in in_references.most_common(_MAX_LISTED_FIELDS)]
        return super().scores(answers) | {
            "field_accuracy": {field: right[field] / rows[field] for field in fields},
            "field_rows": {field: rows[field] for field in fields},
        }

    def _outcomes(self, index: int, answer: Answer) -> dict[str, bool]:
        """Return whether each field of the reference or the reply is right. In valid JSON, null equals absent."""
        reference = self._references[index]
        reply = _fields_in(answer.text)
        is_valid = json_in(answer.text) is not None
        return {field: is_valid and same_json(reference.get(field), reply.get(field)) for field in reference | reply}


def _fields_in(text: str) -> dict[str, JsonValue]:
    value = json_in(text)
    if isinstance(value, list):
        return {_WHOLE_VALUE: value}
    return _flattened(value or {})


def _flattened(value: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Turn `{"a": {"b": 1}}` into `{"a.b": 1}`, at any depth."""
    fields: dict[str, JsonValue] = {}
    for key, inner in value.items():
        if isinstance(inner, dict) and inner:
            fields |= {f"{key}.{name}": leaf for name, leaf in _flattened(inner).items()}
        else:
            fields[key] = inner
    return fields


def same_json(first: JsonValue, second: JsonValue) -> bool:
    """Return whether two values are equal as JSON, in which 1 equals 1.0 but not true."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return first == second and isinstance(first, bool) == isinstance(second, bool)
