"""The messages between a front end and its worker process, one JSON object a line."""

import time
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, Field

from finetune_engine import errors

Progress = Callable[[str, float | None], None]
"""Told what is being done, and the fraction that is complete where that is known."""


def ignore_progress(name: str, fraction: float | None) -> None:
    """The `Progress` of a caller with nowhere to show it."""


def throttled(progress: Progress, seconds: float) -> Progress:
    """Pass on each new activity at once, and its later updates at most every `seconds`."""
    last_name, last_time = "", 0.0

    def report(name: str, fraction: float | None) -> None:
        nonlocal last_name, last_time
        if name != last_name or time.monotonic() - last_time >= seconds:
            last_name, last_time = name, time.monotonic()
            progress(name, fraction)

    return report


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


class Request(BaseModel):
    operation: str
    """A method of the worker's `Operations`, or "cancel"."""
    arguments: dict[str, Any] = {}


class Response(BaseModel):
    """Any number of `progress` and `text` responses answer a request, and then one `result` or `error`."""

    kind: Literal["progress", "text", "result", "error"]
    value: Any

    @classmethod
    def of_error(cls, error: errors.FinetuneError) -> "Response":
        return cls(kind="error", value={"type": type(error).__name__, "fields": vars(error)})

    def as_error(self) -> errors.FinetuneError:
        kind: type[errors.FinetuneError] = getattr(errors, self.value["type"], errors.FinetuneError)
        return kind(**self.value["fields"])
