"""Defines what `predict` and `serve` report."""

from pydantic import BaseModel

from finetune_engine.contract.spec import Task


class PredictReport(BaseModel):
    """Says what was written. `predict --json` prints it."""

    out: str
    task: Task
    rows: int
    predicted_rows: int
    """The other rows are in the file too, each with the reason why it has no prediction."""
    resumed_rows: int
    """The rows that an interrupted call had already done."""
    notices: list[str]


class ServerReport(BaseModel):
    """Says where a server is listening. `serve --json` prints it."""

    url: str
    """The base URL for an OpenAI client."""
    model: str
    notices: list[str]
