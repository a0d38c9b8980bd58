"""The messages between a front end and its worker process, one JSON object a line."""

from typing import Any, Literal

from pydantic import BaseModel

from finetune_engine.contract import errors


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
