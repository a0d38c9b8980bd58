"""The objectives that a run can have, and the rewards that GRPO can be given."""

import re
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, JsonValue

ObjectiveName = Literal["sft", "dpo", "orpo", "kto", "grpo"]

PAIRED_OBJECTIVES = ("dpo", "orpo")
"""These compare the two replies of a pair, which must therefore share a micro-batch."""
PREFERENCE_OBJECTIVES = (*PAIRED_OBJECTIVES, "kto")

OBJECTIVE_SUMMARIES: dict[ObjectiveName, str] = {
    "sft": "SFT learns to write the replies that you give it.",
    "dpo": "DPO learns to prefer each chosen reply to the rejected one.",
    "orpo": "ORPO learns each chosen conversation, and to avoid the rejected reply.",
    "kto": "KTO learns to favour the good replies and to avoid the bad ones.",
    "grpo": "GRPO tries several replies, and learns from those that score best.",
}
REWARD_FORMS = "exact_match, final_number, json, json:SCHEMA.json, regex:PATTERN or FILE.py:FUNCTION"


class Reward(NamedTuple):
    """The parts of the spec's `reward`."""

    kind: Literal["exact_match", "final_number", "json", "schema", "regex", "function"]
    path: str = ""
    """The file of a schema or of a function."""
    argument: str = ""
    """A pattern, or a function's name."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise ValueError if the text has none of the `REWARD_FORMS`."""
        match text.partition(":"):
            case ("exact_match" | "final_number" | "json") as kind, "", _:
                return cls(kind)
            case "json", _, path if path:
                return cls("schema", path)
            case "regex", _, pattern if pattern:
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise ValueError(f"it is not a regular expression: {error}") from None
                return cls("regex", argument=pattern)
        path, _, name = text.rpartition(":")
        if not (path.endswith(".py") and name.isidentifier()):
            raise ValueError(f"it must be {REWARD_FORMS}")
        return cls("function", path, name)

    @property
    def needs_reference(self) -> bool:
        return self.kind in ("exact_match", "final_number", "json")

    def __str__(self) -> str:
        prefixes = {"schema": f"json:{self.path}", "regex": "regex:", "function": f"{self.path}:"}
        return prefixes.get(self.kind, self.kind) + self.argument


class RewardInput(BaseModel):
    """All that a reward may read of a row."""

    row: int
    prompt: str | list[dict[str, JsonValue]]
    """It is a list of messages only if the row has one, as in TRL."""
    reference: str | None
    columns: dict[str, JsonValue]
