"""The wizard's answers so far. Screens come and go as the user moves back and forth; this stays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from finetune_engine.hardware import Box, detect
from finetune_engine.runs.create import make_request
from finetune_engine.spec import Method, Spec


@dataclass
class Draft:
    settings: dict[str, Any] = field(default_factory=dict)
    """The spec keys that the user has set."""
    box: Box = field(default_factory=detect)
    method: Method | None = None
    """The option picked on the Plan screen, where it is not the recommended one."""
    out: str | None = None
    sample_prompts: list[str] = field(default_factory=list)

    def request(self, changes: Mapping[str, Any] | None = None) -> Spec:
        """The request as it would be with `changes`, in which an empty value unsets its key."""
        return make_request(self._with(changes or {}))

    def update(self, changes: Mapping[str, Any]) -> None:
        self.settings = self._with(changes)

    def _with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in {**self.settings, **changes}.items() if value not in (None, "")}
