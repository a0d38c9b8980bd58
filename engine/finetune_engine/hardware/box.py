"""The description of a box."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

DeviceKind = Literal["cpu", "cuda", "hpu"]

GAUDI_UNTESTED = "Gaudi support has not run on Gaudi hardware."


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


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

    @property
    def has_bf16(self) -> bool:
        """In hardware. torch also reports bf16 on a T4, where it is emulated."""
        return self.capability is None or self.capability >= (8, 0)


class Host(_Part):
    name: str
    cores: int
    ram_total_bytes: int
    ram_free_bytes: int
    disk_free_bytes: int


class Box(_Part):
    gpus: list[Gpu]
    host: Host
    notes: list[str] = []

    @property
    def kind(self) -> DeviceKind:
        return self.gpus[0].kind if self.gpus else "cpu"

    @property
    def has_bf16(self) -> bool:
        return bool(self.gpus) and all(gpu.has_bf16 for gpu in self.gpus)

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
        return self.model_copy(update={"gpus": [gpu for gpu in self.gpus if gpu in freest[:devices]]})

    def capacity_bytes(self, devices: int) -> int:
        """The memory that the tightest device of a run can count on. CPU processes share the RAM."""
        return min((gpu.free_bytes for gpu in self.using(devices).gpus), default=self.host.ram_free_bytes // devices)
