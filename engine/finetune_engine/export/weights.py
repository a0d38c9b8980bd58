"""Prepares a run's weights for export on the CPU: merges the adapter, and casts them to the base model's dtype."""

from collections import Counter

import psutil
import torch
from safetensors import safe_open
from transformers import PreTrainedConfig

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.host import ram
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.facts import load_config
from finetune_engine.model.files import ModelFiles, fetch_config
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import format_bytes

_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def result_config(folder: RunFolder, spec: Spec) -> PreTrainedConfig:
    """Return the config of the trained model. An adapter has none of its own, so it gets the base model's."""
    return load_config(spec, ModelFiles(folder.model_dir, None) if spec.method == "full" else fetch_config(spec))


def merge_adapter(model: CausalLM, progress: Progress) -> CausalLM:
    """Return the model with its adapter added into its weights. Weights without an adapter stay memory-mapped."""
    from peft.tuners.lora import LoraLayer

    progress("Merging the adapter", None)
    _require_ram(sum(layer.get_base_layer().weight.nbytes for layer in model.modules() if isinstance(layer, LoraLayer)))
    merged = model.model.merge_and_unload()
    return CausalLM(merged, model.compute_dtype, model.original_dropout).eval()


def base_dtype(spec: Spec) -> torch.dtype | None:
    """Return the base's dtype, or None if the base is gone. Its files count first, as a config may misstate it."""
    try:
        files = fetch_config(spec)
        declared: torch.dtype | None = load_config(spec, files).dtype
    except InputError:
        return None
    elements_by_dtype: Counter[str] = Counter()
    for path in files.path.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                elements_by_dtype[tensor.get_dtype()] += torch.Size(tensor.get_shape()).numel()
    if not elements_by_dtype:
        return declared
    [(commonest, _)] = elements_by_dtype.most_common(1)
    return _STORED_DTYPES.get(commonest, declared)


def cast_parameters(model: CausalLM, dtype: torch.dtype) -> None:
    """Cast the parameters to a dtype. Buffers are left alone, since rotary frequencies must stay exact."""
    _require_ram(sum(p.numel() for p in model.parameters() if p.dtype != dtype) * dtype.itemsize)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def _require_ram(needed: int) -> None:
    _, free_ram = ram()
    free = free_ram + psutil.swap_memory().free
    if needed > free:
        raise InputError(
            "Not enough memory",
            f"The changed weights take {format_bytes(needed)} of RAM, and {format_bytes(free)} is free.",
            "Close other programs, or copy the run folder to a larger machine and export it there; no GPU is needed.",
        )
