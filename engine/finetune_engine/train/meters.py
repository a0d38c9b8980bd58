"""What this process uses of its device and its host."""

import os
import resource
import sys
from pathlib import Path

import psutil
import torch

from finetune_engine.events import DeviceMemory, HostUse
from finetune_engine.hardware.gaudi import detect_gaudis
from finetune_engine.hardware.host import ram
from finetune_engine.hardware.nvidia import read_sensors
from finetune_engine.locations import free_bytes


def memory_now(device: torch.device) -> DeviceMemory:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        sizes = {"used_bytes": torch.cuda.memory_reserved(device), "capacity_bytes": card.total_memory}
        return DeviceMemory.model_validate({"name": card.name} | sizes | read_sensors(f"GPU-{card.uuid}"))
    # hl-smi lists the visible modules in the order that ranks claim them.
    if device.type == "hpu" and (gaudis := detect_gaudis()[0][int(os.environ.get("LOCAL_RANK", 0)) :]):
        name, total = gaudis[0].name, gaudis[0].total_bytes
        return DeviceMemory(name=name, used_bytes=total - gaudis[0].free_bytes, capacity_bytes=total)
    share = ram()[0] // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    used, busy = psutil.Process().memory_info().rss, psutil.cpu_percent() / 100
    return DeviceMemory(name="CPU", used_bytes=used, capacity_bytes=share, utilisation=busy)


def host_now(run_folder: Path) -> HostUse:
    total, free = ram()
    return HostUse(ram_used_bytes=total - free, ram_total_bytes=total, disk_free_bytes=free_bytes(run_folder))


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "hpu":
        return int(torch.get_device_module(device).max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
