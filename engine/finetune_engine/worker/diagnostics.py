"""Holds the checks of `doctor` that need torch, and that therefore run in the worker."""

import importlib
import importlib.util
from importlib.metadata import version
from pathlib import Path

import torch

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.device import select_device
from finetune_engine.hardware.installation import TORCH_COMPANIONS, explain_broken_installation

_LIBRARIES = ("transformers", "accelerate", "peft", "bitsandbytes")
_MAX_NEW_TOKENS = 16


def try_libraries(kind: DeviceKind) -> str:
    """Import the libraries, multiply two matrices on each device, and return the libraries' versions.

    A real matmul is needed, since a GPU that torch cannot use may still be reported as available.
    """
    companions = [name for name in TORCH_COMPANIONS if importlib.util.find_spec(name)]
    for name in (*companions, *_LIBRARIES):
        try:
            importlib.import_module(name)
        except Exception as error:  # A broken installation can raise any exception.
            cause = f"{name} cannot be imported: {summarise(error)}"
            unexplained = FinetuneError("A library is broken", cause, f"Run `pip install --upgrade {name}`.")
            raise explain_broken_installation(error) or unexplained from None
    try:
        if kind != "cpu" and select_device().type != kind:
            raise RuntimeError("it finds none")
        for index in range(torch.cuda.device_count() if kind == "cuda" else 1):
            ones = torch.ones(8, 8, device=torch.device(kind, index))
            (ones @ ones).sum().item()
    except RuntimeError as error:
        cause = f"torch {torch.__version__} cannot use the GPU: {summarise(error)}"
        raise FinetuneError("torch cannot use the GPU", cause, "Install a build that suits GPU and driver.") from None
    return ", ".join(f"{name} {version(name)}" for name in ("torch", *_LIBRARIES))


def reply_from_export(folder: Path, prompt: str) -> str:
    """Load a merged export on the CPU, and return its greedy reply."""
    import transformers  # At the top of the module, a failing import would keep `try_libraries` from reporting it.

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output_ids = model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
    return str(tokenizer.decode(output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
