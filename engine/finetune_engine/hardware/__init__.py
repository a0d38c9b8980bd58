"""This package detects what the machine has. Detection imports no torch, so that it never claims a GPU."""

from pathlib import Path

from finetune_engine.hardware.amd import detect_amd_problems
from finetune_engine.hardware.capabilities import DeviceKind
from finetune_engine.hardware.gaudi import detect_gaudis
from finetune_engine.hardware.host import detect_host
from finetune_engine.hardware.machine import Gpu, Host, Machine, Platform, Problem
from finetune_engine.hardware.nvidia import detect_gpus
from finetune_engine.hardware.platforms import detect_platform, is_wsl
from finetune_engine.hardware.torch_build import installed_torch_version

__all__ = ["DeviceKind", "Gpu", "Host", "Machine", "Platform", "Problem", "detect"]


def detect(run_folder: Path = Path()) -> Machine:
    """Describe this machine. Its free disk is that of the file system which holds `run_folder`."""
    gpus, notes, problems = detect_gpus()
    if not gpus:
        gpus, gaudi_notes = detect_gaudis()
        notes += gaudi_notes
    if not gpus:
        problems += detect_amd_problems()
    notes += [f"{problem.cause} {problem.next_step}" for problem in problems]
    return Machine(
        gpus=gpus,
        host=detect_host(run_folder),
        platform=detect_platform(),
        notes=notes,
        problems=problems,
        torch_version=installed_torch_version(),
        is_wsl=is_wsl(),
    )
