"""The best backend that a device has, checked there against torch's AdamW before it is trusted."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from finetune_kernels.build import BuildError
from finetune_kernels.host import load_host
from finetune_kernels.portable import PortableBatch
from finetune_kernels.table import CHUNK, LAYOUTS, Backend, Layout, Settings, Slot

_SIZES = (7, 2 * CHUNK + 5, 1001)
_STEPS = 3


class Choice(NamedTuple):
    backend: Backend
    notice: str | None
    """Why this is not the compiled kernel."""


@cache
def choose_backend(device: torch.device, folder: Path) -> Choice:
    """`folder` caches what is built."""
    try:
        backend = _load(device, folder)
        if not (wrong := [layout.name for layout in LAYOUTS if not agrees_with_torch(backend, layout, device)]):
            return Choice(backend, None)
        reason = f"its results for {', '.join(wrong)} differ from torch's"
    except (BuildError, ImportError, OSError, RuntimeError) as error:  # A missing NVRTC is a RuntimeError.
        reason = " ".join(str(error).split())[:300]
    return Choice(PortableBatch, f"The fused AdamW kernel is not used ({reason}). The same update runs in PyTorch.")


def _load(device: torch.device, folder: Path) -> Backend:
    if device.type == "cpu":
        return load_host(folder)
    if device.type == "cuda":
        try:
            from finetune_kernels.cuda import load_cuda
        except ModuleNotFoundError as error:  # The bindings come with recent CUDA builds of torch, but not with 2.8.
            if torch.version.cuda is None:
                raise
            major = torch.version.cuda.partition(".")[0]
            raise BuildError(f"it needs `pip install 'cuda-bindings=={major}.*'`") from error
        return load_cuda(device, folder)
    raise BuildError(f"it has no build for {device.type}")


def agrees_with_torch(backend: Backend, layout: Layout, device: torch.device) -> bool:
    """A few steps on tensors with a tail, with several chunks, and with an odd address."""
    draw = torch.Generator().manual_seed(0)

    def random(size: int, dtype: torch.dtype) -> torch.Tensor:
        return (torch.rand(size + 1, generator=draw, device="cpu") - 0.5).to(device, dtype)[size == _SIZES[-1] :][:size]

    slots = []
    for size in _SIZES:
        mean, square = (torch.zeros(size, dtype=layout.moment, device=device) for _ in range(2))
        state = (mean, square, torch.zeros((), dtype=torch.float32, device=device))
        settings = Settings.of(0.1, (0.9, 0.999), 1e-8, 0.5)
        slots.append(Slot(random(size, layout.weight), random(size, layout.gradient), *state, size, 0, settings))
    twins = [slot.weight.cpu().double() for slot in slots]
    reference = torch.optim.AdamW(twins, lr=0.1, weight_decay=0.5)
    batch = backend(layout, slots)
    for _ in range(_STEPS):
        for slot, twin in zip(slots, twins, strict=True):
            twin.grad = slot.gradient.copy_(random(len(twin), layout.gradient)).cpu().double() / 2
        squares = sum(float(slot.gradient.cpu().double().square().sum()) for slot in slots)
        if not abs(batch.sum_squares().item() / squares - 1) < 1e-4:
            return False
        batch.update(torch.tensor(0.5, dtype=torch.float32, device=device))
        reference.step()
        for slot in slots:
            slot.steps_done.add_(1)
    # Each step may round by a unit in bf16's last place.
    tolerance = _STEPS * 2**-7 if torch.bfloat16 in (layout.weight, layout.moment) else 1e-5
    return all(
        (got.cpu().double() - wanted).abs().max() <= tolerance * wanted.abs().max()
        for slot, twin in zip(slots, twins, strict=True)
        for got, wanted in [
            (slot.weight, twin),
            (slot.mean, reference.state[twin]["exp_avg"]),
            (slot.square, reference.state[twin]["exp_avg_sq"]),
        ]
    )
