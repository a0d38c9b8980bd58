"""The planner and the engine both ask here what a kind of device can do, so that they cannot disagree."""

from dataclasses import dataclass
from typing import Literal

DeviceKind = Literal["cpu", "cuda", "hpu"]

_VOLTA = (7, 0)
_AMPERE = (8, 0)


@dataclass(frozen=True)
class Capabilities:
    """The identity of a device, and all that follows from it."""

    kind: DeviceKind
    compute_capability: tuple[int, int] | None = None
    """Only NVIDIA GPUs have one."""
    is_wsl: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def has_bf16(self) -> bool:
        """Whether bf16 runs in hardware. torch also reports bf16 on a T4, where it is emulated."""
        return self.kind == "hpu" or self._is_ampere_or_later

    @property
    def has_tf32(self) -> bool:
        return self._is_ampere_or_later

    @property
    def has_flash_attention(self) -> bool:
        return self._is_ampere_or_later

    @property
    def has_grouped_products(self) -> bool:
        return self._is_ampere_or_later

    @property
    def has_triton(self) -> bool:
        """Whether Triton can build element-wise kernels for the device."""
        return self.compute_capability is not None and self.compute_capability >= _VOLTA

    @property
    def has_fused_torch_adamw(self) -> bool:
        return self.kind != "hpu"

    @property
    def needs_fixed_shapes(self) -> bool:
        """Whether batches must come in a few fixed shapes, because the device compiles a graph for each new one."""
        return self.kind == "hpu"

    @property
    def has_expandable_segments(self) -> bool:
        """Whether the CUDA allocator may grow its segments. Several WSL drivers fail on the calls that this takes."""
        return self.kind == "cuda" and not self.is_wsl

    @property
    def spills_to_host_memory(self) -> bool:
        """Whether the driver moves to host RAM what does not fit, and crawls, where it should report out of memory."""
        return self.kind == "cuda" and self.is_wsl

    @property
    def _is_ampere_or_later(self) -> bool:
        return self.compute_capability is not None and self.compute_capability >= _AMPERE
