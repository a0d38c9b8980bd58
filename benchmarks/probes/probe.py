"""What a probe is, what it is given, and what it reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Settings = Mapping[str, object]
"""Spec keys and their values, as `--set` takes them."""
Figures = dict[str, object]
"""What a probe measured, as JSON values."""
Status = Literal["passed", "failed", "skipped", "timed out", "not run"]


@dataclass(frozen=True)
class Probe:
    """A function that takes a `Context` and `arguments`, and returns its figures. It fails by raising."""

    name: str
    function: str
    """The module and the function, as `module:function`. Only the probe's own process imports it."""
    arguments: Mapping[str, object] = field(default_factory=dict)
    limit_seconds: float = 120
    exclusive: bool = False
    """Whether it needs the GPU to itself."""
    after: str | None = None
    """The probe that must have passed first, because this one reads its files."""


@dataclass(frozen=True)
class Context:
    device: str
    folder: Path
    """An empty folder for this probe, which is also its working directory."""
    earlier_folder: Path | None
    """The folder of the probe that `Probe.after` names."""

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"


@dataclass(frozen=True)
class Result:
    status: Status
    figures: Figures = field(default_factory=dict)
    reason: str = ""


class SkipError(Exception):
    """The probe cannot say anything on this machine."""
