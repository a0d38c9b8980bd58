"""What this box has. Nothing here imports torch, so looking never claims a GPU."""

from finetune_engine.hardware.box import Box, Gpu, Host
from finetune_engine.hardware.host import detect_host
from finetune_engine.hardware.nvidia import detect_gpus

__all__ = ["Box", "Gpu", "Host", "detect"]


def detect() -> Box:
    gpus, notes = detect_gpus()
    return Box(gpus=gpus, host=detect_host(), notes=notes)
