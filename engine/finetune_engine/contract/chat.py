"""Defines the settings of a chat reply, and what is reported about it."""

from pydantic import BaseModel, Field


class Sampling(BaseModel):
    """Says how a reply is generated."""

    system_prompt: str | None = None
    """None selects the run's own system prompt, and an empty string means no system prompt."""
    temperature: float = Field(0, ge=0, le=5)
    """0 means greedy decoding."""
    top_p: float = Field(1, gt=0, le=1)
    max_tokens: int | None = Field(None, gt=0)


class Reply(BaseModel):
    """Reports on a finished reply, whose text has already been streamed."""

    tokens: int
    seconds: float
    notices: list[str]
