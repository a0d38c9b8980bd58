"""Gives `Worker` the methods of `Operations` without importing that class. proxy.pyi gives them their types."""

from collections.abc import Callable
from functools import partial


class OperationsProxy:
    """Forwards every public method that it does not define to `self._call(name, ...)`."""

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name)
