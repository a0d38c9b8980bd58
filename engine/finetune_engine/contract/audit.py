"""Defines what `audit` reports, and the corrections that the user makes from it."""

from pydantic import BaseModel

from finetune_engine.contract.spec import Task

CUT_OFF_MARK = " [cut off]"


class Suspect(BaseModel):
    """A row of the data whose reply may be wrong."""

    row: int
    table: int
    """The index of the row's file or sheet, among all those of the data."""
    file: str | None
    """The name of that file, if the data has several."""
    score: float
    """How much harder the model found this reply than the typical one. It serves only to rank the rows."""
    prompt: str
    reference: str
    suggested: str
    """For classification, the likeliest other label. Otherwise, the model's own reply."""

    @property
    def is_suggestion_whole(self) -> bool:
        return bool(self.suggested) and not self.suggested.endswith(CUT_OFF_MARK)


class AuditReport(BaseModel):
    task: Task
    rows: int
    """How many rows were ranked."""
    suspects: list[Suspect]
    """The likeliest to be wrong comes first."""
    labels: list[str]
    """All of a classifier's labels."""
    notices: list[str]


class Correction(BaseModel):
    suspect: Suspect
    reply: str | None
    """The row's new reply, or None to drop the row."""


class CorrectionReport(BaseModel):
    out: str
    rows: int
    keeps_columns: bool
    """Whether the new file has the data's own columns, so that the same settings read it."""
    notices: list[str]
