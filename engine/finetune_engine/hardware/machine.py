"""These types describe a machine: its GPUs, its host and the platform that it is rented from."""

import time
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from finetune_engine.hardware.capabilities import Capabilities, DeviceKind
from finetune_engine.util.units import format_bytes

TorchVersion = tuple[int, int]
"""The major and minor number of a release of torch."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Problem(_Frozen):
    """Something that keeps a GPU from being used, and what to do about it."""

    cause: str
    next_step: str


class GpuUser(_Frozen):
    """A process that holds memory on a GPU."""

    pid: int
    name: str
    used_bytes: int | None


class Gpu(_Frozen):
    """An NVIDIA GPU, or a Gaudi."""

    kind: Literal["cuda", "hpu"] = "cuda"
    name: str
    uuid: str | None = None
    module_id: int | None = None
    """A Gaudi is selected by this id, which differs from its index."""
    capability: tuple[int, int] | None = None
    total_bytes: int
    free_bytes: int
    is_unified: bool = False
    """The GPU shares the host's RAM, and has no memory of its own."""
    users: list[GpuUser] = []
    problem: Problem | None = None
    """This says why the installed torch cannot use it."""

    @property
    def used_by(self) -> str:
        """Return a sentence that names the processes on this GPU, or nothing if it is idle."""
        users = [
            f"{user.name} (pid {user.pid}" + (f", {format_bytes(user.used_bytes)})" if user.used_bytes else ")")
            for user in self.users
        ]
        return f"In use by {', '.join(users)}." if users else ""

    @property
    def has_bf16(self) -> bool:
        return Capabilities(self.kind, self.capability).has_bf16


class Host(_Frozen):
    """The CPU, the RAM and the disk of a machine."""

    name: str
    cores: int
    ram_total_bytes: int
    ram_free_bytes: int
    disk_free_bytes: int
    cache_free_bytes: int | None = None
    """The model cache has this much free space. It is None if the cache is on the run's disk."""

    @property
    def download_room(self) -> int:
        return self.disk_free_bytes if self.cache_free_bytes is None else self.cache_free_bytes


class Platform(_Frozen):
    """A hosted platform or a scheduler, with the limits that it sets."""

    name: str
    lasting_folder: str | None = None
    """Only what is in this folder persists when the machine is taken away."""
    quota_bytes: int | None = None
    """The lasting folder may hold this much."""
    time_limit_seconds: int | None = None
    ends_at: float | None = None
    """The machine is taken away at this Unix time, if it is known."""

    @property
    def seconds_left(self) -> float | None:
        return max(1, self.ends_at - time.time()) if self.ends_at else self.time_limit_seconds

    def deletes(self, path: Path) -> bool:
        """Return whether `path` is deleted when the machine is taken away."""
        return self.lasting_folder is not None and not path.is_relative_to(self.lasting_folder)


class Machine(_Frozen):
    """The hardware that a run is planned for. Without GPUs, the run uses the CPU."""

    gpus: list[Gpu]
    host: Host
    platform: Platform | None = None
    notes: list[str] = []
    problems: list[Problem] = []
    torch_version: TorchVersion | None = None
    """This version of torch is installed. It is None for a machine from the GPU table."""
    is_wsl: bool = False
    """Whether Linux runs under Windows, whose GPU driver manages memory differently."""
    is_imagined: bool = False
    """The machine comes from the GPU table, so it can be planned for but not trained on. The name is a JSON key."""

    @property
    def kind(self) -> DeviceKind:
        return self.gpus[0].kind if self.gpus else "cpu"

    @property
    def capabilities(self) -> Capabilities:
        """Return what every one of its GPUs can do, or else what its CPU can."""
        oldest = min((gpu.capability for gpu in self.gpus if gpu.capability), default=None)
        return Capabilities(self.kind, oldest, self.is_wsl)

    @property
    def has_bf16(self) -> bool:
        return self.capabilities.has_bf16

    @property
    def matching_gpu_count(self) -> int:
        """Count the GPUs that work well together: those of the freest one's model that have half its free memory."""
        if not self.gpus:
            return 1
        best = max(self.gpus, key=lambda gpu: gpu.free_bytes)
        return sum(gpu.name == best.name and gpu.free_bytes >= best.free_bytes / 2 for gpu in self.gpus)

    def using(self, devices: int) -> Self:
        """Return the machine with only the GPUs that such a run takes: the freest, and of one model if possible."""
        freest = sorted(self.gpus, key=lambda gpu: -gpu.free_bytes)
        if devices <= self.matching_gpu_count:
            freest = [gpu for gpu in freest if gpu.name == freest[0].name]
        taken = set(map(id, freest[:devices]))
        return self.model_copy(update={"gpus": [gpu for gpu in self.gpus if id(gpu) in taken]})

    def capacity_bytes(self, devices: int) -> int:
        """Return the memory that the tightest device of a run can count on. CPU processes share the RAM."""
        return min((gpu.free_bytes for gpu in self.using(devices).gpus), default=self.host.ram_free_bytes // devices)
