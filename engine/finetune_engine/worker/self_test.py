"""A real product on each device, since a card that torch cannot use may still report as available."""

import importlib
import importlib.util
from importlib.metadata import version

import torch

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.device import select_device
from finetune_engine.hardware.installation import TORCH_COMPANIONS, explain_broken_installation

_LIBRARIES = ("transformers", "accelerate", "peft", "bitsandbytes")


def try_libraries(kind: DeviceKind) -> str:
    """Imports the libraries, multiplies two matrices on each device, and returns the libraries' versions."""
    companions = [name for name in TORCH_COMPANIONS if importlib.util.find_spec(name)]
    for name in (*companions, *_LIBRARIES):
        try:
            importlib.import_module(name)
        except Exception as error:  # A broken install fails in any way.
            cause = f"{name} cannot be imported: {summarise(error)}"
            unexplained = FinetuneError("A library is broken", cause, f"Run `pip install --upgrade {name}`.")
            raise explain_broken_installation(error) or unexplained from None
    try:
        if kind != "cpu" and select_device().type != kind:
            raise RuntimeError("it finds none")
        for number in range(torch.cuda.device_count() if kind == "cuda" else 1):
            ones = torch.ones(8, 8, device=torch.device(kind, number))
            (ones @ ones).sum().item()
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot use the card: {summarise(error)}"
        raise FinetuneError("torch cannot use the card", cause, "Install a build that suits card and driver.") from None
    return ", ".join(f"{name} {version(name)}" for name in ("torch", *_LIBRARIES))
