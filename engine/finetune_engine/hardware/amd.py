"""AMD GPUs are detected only to tell the user that they are not used."""

from pathlib import Path

from finetune_engine.hardware.machine import Problem

ROCM_DEVICE_FILE = Path("/dev/kfd")


def detect_amd_problems() -> list[Problem]:
    """Return a problem if this machine has a GPU that ROCm could use."""
    if not ROCM_DEVICE_FILE.exists():
        return []
    cause = "This machine has an AMD GPU, but only NVIDIA GPUs and Gaudis are supported, so the CPU is used."
    return [Problem(cause=cause, next_step="Choose a small model, or a machine with a supported GPU.")]
