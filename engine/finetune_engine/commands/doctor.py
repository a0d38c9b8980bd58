"""These commands are the checks of `doctor` that need torch."""

import importlib
import importlib.util
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from finetune_engine.commands import Command, Context
from finetune_engine.contract.errors import FinetuneError, InputError, summarise
from finetune_engine.contract.precision_report import PrecisionReport
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.backends import backend_named
from finetune_engine.hardware.installation import TORCH_COMPANIONS, explain_broken_installation

_LIBRARIES = ("transformers", "accelerate", "peft", "bitsandbytes")
_MAX_NEW_TOKENS = 16


@dataclass(frozen=True)
class TryLibraries(Command[str]):
    """Imports the libraries, multiplies two matrices on each device, and returns the libraries' versions.

    A real matmul is needed, since a GPU that torch cannot use may still be reported as available.
    """

    kind: DeviceKind

    def run(self, context: Context) -> str:
        import torch

        from finetune_engine.hardware.device import select_device

        companions = [name for name in TORCH_COMPANIONS if importlib.util.find_spec(name)]
        for name in (*companions, *_LIBRARIES):
            try:
                importlib.import_module(name)
            except Exception as error:  # A broken installation can raise any exception.
                cause = f"{name} cannot be imported: {summarise(error)}"
                unexplained = FinetuneError("A library is broken", cause, f"Run `pip install --upgrade {name}`.")
                raise explain_broken_installation(error) or unexplained from None
        try:
            backend = backend_named(self.kind)
            if not backend.capabilities().is_cpu and select_device().type != backend.device_type:
                raise RuntimeError("it finds none")
            for index in range(backend.module.device_count() if backend.is_selected_by_index else 1):
                ones = torch.ones(8, 8, device=torch.device(backend.device_type, index))
                (ones @ ones).sum().item()
        except RuntimeError as error:
            cause = f"torch {torch.__version__} cannot use the GPU: {summarise(error)}"
            next_step = "Install a build that suits GPU and driver."
            raise FinetuneError("torch cannot use the GPU", cause, next_step) from None
        return ", ".join(f"{name} {version(name)}" for name in ("torch", *_LIBRARIES))


@dataclass(frozen=True)
class BuildTinyModel(Command[None]):
    """Writes the tiny model that `doctor --full` trains."""

    folder: Path

    def run(self, context: Context) -> None:
        from finetune_engine.model.tiny import build_model

        build_model(self.folder)


@dataclass(frozen=True)
class AskExport(Command[str]):
    """Loads a merged export on the CPU with transformers alone, and returns its greedy reply."""

    folder: Path
    prompt: str

    def run(self, context: Context) -> str:
        import torch
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32, use_kernels=False)
        messages = [{"role": "user", "content": self.prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output_ids = model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
        return str(tokenizer.decode(output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


@dataclass(frozen=True)
class ComparePrecisions(Command[PrecisionReport]):
    """Measures each precision's gradient error and speed on the spec's model and data."""

    spec: Spec

    def check(self) -> None:
        if self.spec.is_encoder:
            cause = "An encoder's weights and answers are always in fp32."
            raise InputError("Only a language model's precisions are compared", cause, "Leave precision unset.")

    def run(self, context: Context) -> PrecisionReport:
        from finetune_engine.train.precision_trials import compare_precisions

        return compare_precisions(self.spec, context.progress)
