"""The description of a box."""

import time
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from finetune_engine.hardware.capabilities import Capabilities, DeviceKind
from finetune_engine.util.units import format_bytes


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Problem(_Part):
    """Something that keeps a card from being used."""

    cause: str
    next_step: str


class GpuUser(_Part):
    pid: int
    name: str
    used_bytes: int | None


class Gpu(_Part):
    """An NVIDIA card, or a Gaudi."""

    kind: Literal["cuda", "hpu"] = "cuda"
    name: str
    uuid: str | None = None
    module_id: int | None = None
    """What a Gaudi is chosen by. It differs from its index."""
    capability: tuple[int, int] | None = None
    total_bytes: int
    free_bytes: int
    is_unified: bool = False
    """Whether its memory is the host's RAM."""
    users: list[GpuUser] = []
    problem: Problem | None = None
    """Why the installed torch cannot use it."""

    @property
    def used_by(self) -> str:
        users = [
            f"{user.name} (pid {user.pid}" + (f", {format_bytes(user.used_bytes)})" if user.used_bytes else ")")
            for user in self.users
        ]
        return f"In use by {', '.join(users)}." if users else ""

    @property
    def has_bf16(self) -> bool:
        return Capabilities(self.kind, self.capability).has_bf16


class Host(_Part):
    name: str
    cores: int
    ram_total_bytes: int
    ram_free_bytes: int
    disk_free_bytes: int
    cache_free_bytes: int | None = None
    """For downloaded models, where they go to another disk than the run."""

    @property
    def download_room(self) -> int:
        return self.disk_free_bytes if self.cache_free_bytes is None else self.cache_free_bytes


class Platform(_Part):
    name: str
    lasting_folder: str | None = None
    quota_bytes: int | None = None
    """Of the lasting folder."""
    time_limit_seconds: int | None = None
    ends_at: float | None = None
    """In epoch seconds, where it is known."""

    @property
    def seconds_left(self) -> float | None:
        return max(1, self.ends_at - time.time()) if self.ends_at else self.time_limit_seconds

    def loses(self, path: Path) -> bool:
        return self.lasting_folder is not None and not path.is_relative_to(self.lasting_folder)


class Machine(_Part):
    gpus: list[Gpu]
    host: Host
    platform: Platform | None = None
    notes: list[str] = []
    problems: list[Problem] = []
    torch_version: tuple[int, int] | None = None
    """The major and minor version of the installed torch. It is None for a machine from the GPU table."""
    is_wsl: bool = False
    """Whether Linux runs under Windows, whose GPU driver manages memory differently."""
    is_imagined: bool = False
    """Whether it comes from the card table, to plan for."""

    @property
    def kind(self) -> DeviceKind:
        return self.gpus[0].kind if self.gpus else "cpu"

    @property
    def capabilities(self) -> Capabilities:
        """What every one of its GPUs can do, or else its CPU."""
        oldest = min((gpu.capability for gpu in self.gpus if gpu.capability), default=None)
        return Capabilities(self.kind, oldest, self.is_wsl)

    @property
    def has_bf16(self) -> bool:
        return self.capabilities.has_bf16

    @property
    def peers(self) -> int:
        """How many cards work well together: those like the freest one, and not half taken by something else."""
        if not self.gpus:
            return 1
        best = max(self.gpus, key=lambda gpu: gpu.free_bytes)
        return sum(gpu.name == best.name and gpu.free_bytes >= best.free_bytes / 2 for gpu in self.gpus)

    def using(self, devices: int) -> Self:
        """The box with only the cards that a run on this many takes: the freest, and alike where there is a choice."""
        freest = sorted(self.gpus, key=lambda gpu: -gpu.free_bytes)
        if devices <= self.peers:
            freest = [gpu for gpu in freest if gpu.name == freest[0].name]
        taken = set(map(id, freest[:devices]))
        return self.model_copy(update={"gpus": [gpu for gpu in self.gpus if id(gpu) in taken]})

    def capacity_bytes(self, devices: int) -> int:
        """The memory that the tightest device of a run can count on. CPU processes share the RAM."""
        return min((gpu.free_bytes for gpu in self.using(devices).gpus), default=self.host.ram_free_bytes // devices)
