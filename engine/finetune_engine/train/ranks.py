"""Joining a launch."""

import importlib
import os

import torch
import yaml
from accelerate import PartialState

from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import DeviceKind
from finetune_engine.spec import Spec
from finetune_engine.train.strategies.base import Strategy
from finetune_engine.train.strategies.ddp import Ddp
from finetune_engine.train.strategies.fsdp import Fsdp
from finetune_engine.train.watchdogs import exit_if_it_hangs

_PROBE_SECONDS = 90
_LAUNCHER_FLAGS = {"fsdp": "ACCELERATE_USE_FSDP", "zero2": "ACCELERATE_USE_DEEPSPEED"}


def join(spec: Spec, folder: RunFolder, kind: DeviceKind) -> Strategy:
    """Take this process's place in the launch, and check that it is the launch that was asked for."""
    if kind == "hpu":
        importlib.import_module("habana_frameworks.torch")
    state = PartialState(cpu=kind == "cpu")
    if state.device.type != kind:
        raise FinetuneError(
            "torch cannot use the card",
            f"The driver shows one, but torch {torch.__version__} finds none.",
            "Install a build of torch that suits the driver, or hide the card with CUDA_VISIBLE_DEVICES=''.",
        )
    launched = next((name for name, flag in _LAUNCHER_FLAGS.items() if os.environ.get(flag) == "true"), None)
    if state.num_processes != spec.world_size or launched != (
        spec.strategy if spec.strategy in _LAUNCHER_FLAGS else None
    ):
        raise FinetuneError(
            "The launch is not the planned one",
            f"run.yaml asks for {spec.strategy} on {spec.world_size}, "
            f"and accelerate started {launched or 'plain processes'} on {state.num_processes}.",
            f"`finetune-tui resume {folder.path}` writes accelerate.yaml again from run.yaml.",
        )
    device = torch.device("cpu") if kind == "cpu" else state.device
    if not spec.is_distributed:
        return Strategy(device)
    strategy = group_for(spec, folder, device)
    strategy.gather("here")
    with exit_if_it_hangs(folder, _PROBE_SECONDS):
        strategy.sum(torch.ones(2**20, device=device))[0].item()
    return strategy


def group_for(spec: Spec, folder: RunFolder, device: torch.device) -> Strategy:
    if spec.strategy == "fsdp":
        return Fsdp(device, yaml.safe_load(folder.accelerate_file().read_text())["fsdp_config"])
    if spec.strategy == "zero2":
        from finetune_engine.train.strategies.zero2 import Zero2  # DeepSpeed is an extra.

        return Zero2(device, folder.deepspeed_file)
    return Ddp(device)
