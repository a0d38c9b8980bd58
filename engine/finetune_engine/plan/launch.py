"""The accelerate config, command and environment that follow from a spec."""

import sys

import yaml

from finetune_engine.folder import RunFolder
from finetune_engine.hardware import Box
from finetune_engine.spec import Spec


def accelerate_yaml(spec: Spec, box: Box) -> str:
    gpu = box.best_gpu
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "NO",
        "mixed_precision": spec.precision if gpu and spec.precision in ("bf16", "fp16") else "no",
        "num_machines": 1,
        "machine_rank": 0,
        "num_processes": spec.devices,
        "use_cpu": gpu is None,
    }
    if gpu:
        # By UUID, since CUDA and NVML may number the cards differently.
        config["gpu_ids"] = gpu.uuid
    return yaml.safe_dump(config, sort_keys=False)


def launch_command(folder: RunFolder) -> list[str]:
    """`accelerate launch`, from this very environment whether or not it is on the PATH."""
    launcher = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
    return [*launcher, "--config_file", str(folder.accelerate_file), "-m", "finetune_engine.train", str(folder.path)]


def launch_environment(spec: Spec, box: Box) -> dict[str, str]:
    """Defaults, which the user's own environment overrides."""
    return {"OMP_NUM_THREADS": str(max(1, box.host.cores // spec.devices)), "PYTHONUNBUFFERED": "1"}
