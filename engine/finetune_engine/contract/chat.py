"""The settings of a chat reply, and what is reported of it."""

from pydantic import BaseModel, Field


class Sampling(BaseModel):
    system_prompt: str | None = None
    """None stands for the run's own, and an empty one for none."""
    temperature: float = Field(0, ge=0, le=5)
    """0 is greedy."""
    top_p: float = Field(1, gt=0, le=1)
    max_tokens: int | None = Field(None, gt=0)


class Reply(BaseModel):
    tokens: int
    seconds: float
    notices: list[str]
