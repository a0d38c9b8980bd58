"""Defines the messages between a front end and its worker process, which are one JSON object a line."""

import pkgutil
from typing import Any, Literal, Self

from pydantic import BaseModel

from finetune_engine.contract import errors


class Request(BaseModel):
    """Calls a method of `Operations`. A callback among the arguments is sent as None."""

    operation: str
    """The method's name, or "cancel"."""
    positional: list[object] = []
    by_name: dict[str, object] = {}


class Response(BaseModel):
    """Answers a request. Any number of `progress` and `text` responses precede one `result` or `error`."""

    kind: Literal["progress", "text", "result", "error"]
    value: Any
    """For `progress` and `text`, the arguments of the caller's callback."""
    value_class: str | None = None
    """For a result that is a pydantic model, its class as "module:name"."""

    @classmethod
    def of_result(cls, result: object) -> Self:
        """Return the response that carries an operation's result. `as_result` reverses this."""
        result_class = type(result)
        name = f"{result_class.__module__}:{result_class.__qualname__}" if isinstance(result, BaseModel) else None
        return cls(kind="result", value=result, value_class=name)

    def as_result(self) -> object:
        return pkgutil.resolve_name(self.value_class).model_validate(self.value) if self.value_class else self.value

    @classmethod
    def of_error(cls, error: errors.FinetuneError) -> Self:
        """Return the response that carries an error with its class and fields. `as_error` reverses this."""
        return cls(kind="error", value={"type": type(error).__name__, "fields": vars(error)})

    def as_error(self) -> errors.FinetuneError:
        error_class: type[errors.FinetuneError] = getattr(errors, self.value["type"], errors.FinetuneError)
        return error_class(**self.value["fields"])
