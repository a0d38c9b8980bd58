"""What this box has. Nothing here imports torch, so looking never claims a card."""

from finetune_engine.hardware.box import GAUDI_UNTESTED, Box, DeviceKind, Gpu, Host
from finetune_engine.hardware.gaudi import detect_gaudis
from finetune_engine.hardware.host import detect_host
from finetune_engine.hardware.nvidia import detect_gpus

__all__ = ["GAUDI_UNTESTED", "Box", "DeviceKind", "Gpu", "Host", "detect"]


def detect() -> Box:
    gpus, notes = detect_gpus()
    if not gpus:
        gpus, gaudi_notes = detect_gaudis()
        notes += gaudi_notes
    return Box(gpus=gpus, host=detect_host(), notes=notes)
