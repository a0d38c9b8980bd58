"""What a probe is, what it is given, and what it reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Settings = Mapping[str, object]
"""Spec keys and their values, as `--set` takes them."""
Metrics = dict[str, object]
"""What a probe measured, as JSON values."""
Status = Literal["passed", "failed", "skipped", "timed out", "not run"]


@dataclass(frozen=True)
class Probe:
    """A function that takes a `Context` and `arguments`, and returns its metrics. It fails by raising."""

    name: str
    function: str
    """The module and the function, as `module:function`. Only the probe's own process imports it."""
    arguments: Mapping[str, object] = field(default_factory=dict)
    limit_seconds: float = 120
    exclusive: bool = False
    """Whether it needs the GPU to itself."""
    after: str | None = None
    """The probe that must have passed first, because this one reads its files."""
    own_packages: str | None = None
    """The bundle's subfolder whose packages come first on this probe's import path, and on no other's."""


@dataclass(frozen=True)
class Case:
    """What is trained, in a race against the peers or in a check of the kernels."""

    size: Literal["0.5B", "1B", "8B"]
    method: Literal["full", "lora", "qlora"]
    precision: Literal["bf16", "fp16", "fp32"]
    data: Literal["dolly", "shared"] = "dolly"
    """Examples with lengths like Dolly's, or short ones that follow a long shared prompt."""

    @property
    def has_t4_kernels(self) -> bool:
        """Whether the GPU is held to the kernels that a T4 has. Only GPUs of that age train in fp16."""
        return self.precision == "fp16"

    @property
    def name(self) -> str:
        return f"{self.precision}-{self.size.lower()}-{self.method}-{self.data}"


@dataclass(frozen=True)
class Context:
    device: str
    folder: Path
    """An empty folder for this probe, which is also its working directory."""
    earlier_folder: Path | None
    """The folder of the probe that `Probe.after` names."""

    @property
    def is_dry_run(self) -> bool:
        return self.device == "cpu"


@dataclass(frozen=True)
class Result:
    status: Status
    metrics: Metrics = field(default_factory=dict)
    reason: str = ""


class SkipError(Exception):
    """The probe cannot say anything on this machine."""


def packages_folder(scratch: Path, subfolder: str = "") -> Path:
    """Return where the wheels of the bundle, or of one of its subfolders, are installed."""
    return scratch / (f"packages-{subfolder}" if subfolder else "packages")
