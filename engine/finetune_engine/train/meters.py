"""How much memory this process has on its device."""

import os
import resource
import sys

import psutil
import torch

from finetune_engine.events import DeviceMemory
from finetune_engine.hardware.gaudi import detect_gaudis


def memory_now(device: torch.device) -> DeviceMemory:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return DeviceMemory(
            name=card.name, used_bytes=torch.cuda.memory_reserved(device), capacity_bytes=card.total_memory
        )
    # hl-smi lists the visible modules in the order that ranks claim them.
    if device.type == "hpu" and (gaudis := detect_gaudis()[0][int(os.environ.get("LOCAL_RANK", 0)) :]):
        name, total = gaudis[0].name, gaudis[0].total_bytes
        return DeviceMemory(name=name, used_bytes=total - gaudis[0].free_bytes, capacity_bytes=total)
    share = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return DeviceMemory(name="CPU", used_bytes=psutil.Process().memory_info().rss, capacity_bytes=share)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "hpu":
        return int(torch.get_device_module(device).max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
