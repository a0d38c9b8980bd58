"""How a run uses its devices. The loop is written for any number of ranks, and asks these few things of them."""

import resource
import sys

import psutil
import torch
import yaml
from accelerate import Accelerator

from finetune_engine.errors import FinetuneError
from finetune_engine.events import DeviceMemory
from finetune_engine.folder import RunFolder
from finetune_engine.spec import Spec


class Strategy:
    """One process on one device."""

    rank, world_size = 0, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        """The module to call for training and evaluation."""
        return module

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """Add one micro-batch's gradients. After the last, they are the sum over every rank."""
        loss.backward()

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        return value

    def any(self, flag: bool) -> bool:
        """Whether it holds on some rank, so that all of them act alike."""
        return flag if self.world_size == 1 else bool(self.sum(torch.tensor(float(flag), device=self.device)))

    def memory(self) -> list[DeviceMemory]:
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            name, used, capacity = card.name, torch.cuda.memory_reserved(self.device), card.total_memory
        else:
            name, used, capacity = "CPU", psutil.Process().memory_info().rss, psutil.virtual_memory().total
        return [DeviceMemory(name=name, used_bytes=used, capacity_bytes=capacity)]

    def peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def start_strategy(spec: Spec, folder: RunFolder) -> Strategy:
    """Join the launch, and check that it is the one that was asked for."""
    strategy = Strategy(Accelerator().device)
    if strategy.world_size != spec.devices:
        cause = f"The run asks for {spec.devices} devices, and {strategy.world_size} started."
        raise FinetuneError("Wrong number of devices", cause, "Set devices to 1 in run.yaml.")
    wants_gpu = folder.accelerate_file.exists() and not yaml.safe_load(folder.accelerate_file.read_text())["use_cpu"]
    if wants_gpu and strategy.device.type != "cuda":
        raise FinetuneError(
            "torch cannot use the GPU",
            f"The driver shows a card, but torch {torch.__version__} finds none.",
            "Install a CUDA build of torch that suits the driver, or hide the card with CUDA_VISIBLE_DEVICES=''.",
        )
    return strategy
