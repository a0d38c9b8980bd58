"""The description of a box."""

from pydantic import BaseModel, ConfigDict


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Gpu(_Part):
    name: str
    uuid: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int

    @property
    def has_bf16(self) -> bool:
        """In hardware. torch also reports bf16 on a T4, where it is emulated."""
        return self.capability >= (8, 0)


class Host(_Part):
    cores: int
    ram_total_bytes: int
    ram_free_bytes: int
    disk_free_bytes: int


class Box(_Part):
    gpus: list[Gpu]
    host: Host
    notes: list[str] = []

    @property
    def best_gpu(self) -> Gpu | None:
        """The card that a run on one device uses: the first of those with the most free memory."""
        return max(self.gpus, key=lambda gpu: gpu.free_bytes, default=None)

    @property
    def has_bf16(self) -> bool:
        return self.best_gpu is not None and self.best_gpu.has_bf16

    @property
    def capacity_bytes(self) -> int:
        """The memory that a run on one device can count on."""
        return self.best_gpu.free_bytes if self.best_gpu else self.host.ram_free_bytes
