"""NVIDIA cards, through NVML."""

import os
from typing import Any

import psutil
import pynvml

from finetune_engine.hardware.box import Gpu


def detect_gpus() -> tuple[list[Gpu], list[str]]:
    """The cards that CUDA may use, in CUDA's order, and notes on anything unusual."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return [], []
    except pynvml.NVMLError as error:
        return [], [f"The NVIDIA driver does not answer ({error}), so no GPU is used. Check `nvidia-smi`."]
    notes: list[str] = []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        installed = [_describe(handle, notes) for handle in handles]
    except pynvml.NVMLError as error:
        return [], [f"A GPU does not answer ({error}), so none is used. Check `nvidia-smi`."]
    finally:
        pynvml.nvmlShutdown()
    visible = _visible(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if len(visible) < len(installed):
        notes.append(f"CUDA_VISIBLE_DEVICES hides {len(installed) - len(visible)} of {len(installed)} GPUs.")
    return visible, notes


def _describe(handle: Any, notes: list[str]) -> Gpu:
    name = pynvml.nvmlDeviceGetName(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError_NotSupported:
        ram = psutil.virtual_memory()
        total, free = ram.total, ram.available
        notes.append(f"{name} shares the host's RAM.")
    return Gpu(
        name=name,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        capability=pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        total_bytes=total,
        free_bytes=free,
    )


def _visible(installed: list[Gpu], setting: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores: a bad entry ends the list, and a repeated one empties it."""
    if setting is None:
        return installed
    visible: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(installed)
            if entry == str(index) or (entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry))
        ]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible.append(matches[0])
    return visible
