"""An encoder run keeps its training rows, each with an answer from a model that did not train on it.

So it is scored and audited without holding rows out, and without its data.
"""

from pydantic import BaseModel

from finetune_engine.data.records import Conversation
from finetune_engine.tasks.base import Answer
from finetune_engine.util.disk import JsonRecord

PARTITIONS = 10
"""The rows are split into this many partitions. Fine-tuning leaves some of those out, to be validated on."""
FOLDS = 5
"""A head is cross-validated in this many folds, each of which has whole partitions."""


class ValidatedRow(BaseModel):
    row: int
    table: int
    file: str | None
    prompt: str
    reference: str
    row_hash: int
    partition: int
    answer: str | None = None
    """A fine-tuned result has one only for the rows that it left out."""
    confidence: float | None = None
    suspicion: float = 0
    """The negative log-likelihood of the reference, under the best head that was fitted without this row."""
    suggested: str = ""
    """That head's likeliest answer other than the reference."""

    def as_conversation(self) -> Conversation:
        messages = [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.reference}]
        return Conversation(self.row, messages)

    def as_answer(self) -> Answer:
        assert self.answer is not None
        return Answer(self.answer, True, self.confidence)


class Validation(JsonRecord):
    data_fingerprint: str
    rows: list[ValidatedRow]
    model: str = ""
    """The model of the run's result. Of joined encoders, it is the last."""
    revision: str | None = None
    method: str = "head"
    score: float | None = None
    is_tuning: bool = False
    """Whether the heads are done, and run.yaml now describes the fine-tuning that follows them."""

    def answered(self) -> list[ValidatedRow]:
        return [row for row in self.rows if row.answer is not None]

    def splits(self) -> list[tuple[list[ValidatedRow], list[ValidatedRow]]]:
        """Return the rows that each of the answering models was trained on, with those that it answered."""
        if self.method != "head":
            return [([row for row in self.rows if row.answer is None], self.answered())]
        folds = [[row for row in self.rows if row.partition % FOLDS == fold] for fold in range(FOLDS)]
        return [([row for other in folds if other is not own for row in other], own) for own in folds if own]
