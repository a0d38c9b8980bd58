"""The wizard's answers so far. Screens come and go as the user moves back and forth; this stays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from finetune_engine.hardware import Box, detect
from finetune_engine.presets import Recipe
from finetune_engine.runs.create import make_request
from finetune_engine.spec import Method, Spec, flatten


@dataclass
class Draft:
    settings: dict[str, Any] = field(default_factory=dict)
    """The spec keys that the user has set."""
    box: Box = field(default_factory=detect)
    method: Method | None = None
    """The option picked on the Plan screen, where it is not the recommended one."""
    out: str | None = None
    sample_prompts: list[str] = field(default_factory=list)
    recipe_data_keys: frozenset[str] = frozenset()
    """Those that describe a recipe's own dataset, and so go when it does."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(recipe.under({}), recipe_data_keys=frozenset(flatten(recipe.default_data)) - {"data"})

    def request(self, changes: Mapping[str, Any] | None = None) -> Spec:
        """The request as it would be with `changes`, in which an empty value unsets its key."""
        return make_request(self._with(changes or {}))

    def update(self, changes: Mapping[str, Any]) -> None:
        if changes.get("data", self.settings.get("data")) != self.settings.get("data"):
            changes, self.recipe_data_keys = dict.fromkeys(self.recipe_data_keys) | dict(changes), frozenset()
        self.settings = self._with(changes)

    def _with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in {**self.settings, **changes}.items() if value not in (None, "")}
