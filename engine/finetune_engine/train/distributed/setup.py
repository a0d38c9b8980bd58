"""Joining a launch."""

import os

import torch
import yaml
from accelerate import PartialState

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.device import CPU, is_available, set_up
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.distributed.ddp import Ddp
from finetune_engine.train.distributed.fsdp import Fsdp
from finetune_engine.train.distributed.watchdogs import exit_if_it_hangs

_PROBE_SECONDS = 90
_LAUNCHER_FLAGS = {"fsdp": "ACCELERATE_USE_FSDP", "zero2": "ACCELERATE_USE_DEEPSPEED"}


def join(spec: Spec, folder: RunFolder, kind: DeviceKind) -> Strategy:
    """Take this process's place in the launch, and check that it is the launch that was asked for."""
    if not is_available(kind):
        raise FinetuneError(
            "torch cannot use the GPU",
            f"The driver shows one, but torch {torch.__version__} finds none.",
            "Run `finetune-tui doctor`, or train on the CPU with CUDA_VISIBLE_DEVICES=''.",
        )
    _check_launch(spec, folder)
    if not spec.is_distributed:
        # accelerate is not asked, since it refuses even one process beside several RTX 40s on an older driver.
        device = CPU if kind == "cpu" else torch.device(kind, 0)
        set_up(device)
        return Strategy(device)
    state = PartialState(cpu=kind == "cpu")  # This starts the process group.
    device = CPU if kind == "cpu" else state.device
    set_up(device)
    strategy = group_for(spec, folder, device)
    strategy.gather("here")
    with exit_if_it_hangs(folder, _PROBE_SECONDS):
        strategy.sum(torch.ones(2**20, device=device))[0].item()
    return strategy


def _check_launch(spec: Spec, folder: RunFolder) -> None:
    launched = next((name for name, flag in _LAUNCHER_FLAGS.items() if os.environ.get(flag) == "true"), None)
    expected = spec.strategy if spec.strategy in _LAUNCHER_FLAGS else None
    processes = int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else 1
    if processes != spec.world_size or launched != expected:
        raise FinetuneError(
            "The launch is not the planned one",
            f"run.yaml asks for {spec.strategy} on {spec.world_size}, "
            f"and accelerate started {launched or 'plain processes'} on {processes}.",
            f"`finetune-tui resume {folder.path}` writes accelerate.yaml again from run.yaml.",
        )


def group_for(spec: Spec, folder: RunFolder, device: torch.device) -> Strategy:
    if spec.strategy == "fsdp":
        return Fsdp(device, yaml.safe_load(folder.accelerate_file().read_text())["fsdp_config"])
    if spec.strategy == "zero2":
        from finetune_engine.train.distributed.zero2 import Zero2  # DeepSpeed is an extra.

        return Zero2(device, folder.deepspeed_file)
    return Ddp(device)
