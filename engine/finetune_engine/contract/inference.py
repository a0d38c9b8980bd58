"""Defines what `chat`, `predict`, `serve` and `audit` report, a reply's settings, and an audit's corrections."""

from pydantic import BaseModel, Field

CUT_OFF_MARK = " [cut off]"


class Sampling(BaseModel):
    """Says how a reply is generated."""

    system_prompt: str | None = None
    """None selects the run's own system prompt, and an empty string means no system prompt."""
    temperature: float = Field(0, ge=0, le=5)
    """0 means greedy decoding."""
    top_p: float = Field(1, gt=0, le=1)
    max_tokens: int | None = Field(None, gt=0)
    seed: int | None = None
    frequency_penalty: float = Field(0, ge=-2, le=2)
    """It is taken off a token's logit for each time that the reply has that token."""
    presence_penalty: float = Field(0, ge=-2, le=2)
    """It is taken off the logit of each token that the reply has."""


class ChatReport(BaseModel):
    """Reports on a finished reply, whose answer has already been streamed."""

    tokens: int
    seconds: float
    notices: list[str]
    reasoning: str = ""
    confidence: float | None = None
    """The probability that a classifier's label, or an extractor's whole record, is right."""
    probabilities: dict[str, float] = {}
    """An encoder's likeliest labels."""

    @property
    def probabilities_text(self) -> str:
        return ", ".join(f"{label} {probability:.1%}" for label, probability in self.probabilities.items())

    @property
    def remarks(self) -> list[str]:
        """The lines that a front end of plain text shows beside the answer."""
        reasoning = [f"Reasoning: {self.reasoning}"] if self.reasoning else []
        confidence = [] if self.confidence is None else [f"Confidence: {self.confidence:.1%}"]
        return reasoning + confidence + ([f"Likeliest: {self.probabilities_text}"] if self.probabilities else [])


class PredictReport(BaseModel):
    """Says what was written. `predict --json` prints it."""

    out: str
    task: str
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
    task: str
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
