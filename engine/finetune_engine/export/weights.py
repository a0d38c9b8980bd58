"""A run's result as one model on the CPU, with any adapter folded in."""

from collections import Counter
from typing import Any

import psutil
import torch
from safetensors import safe_open

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.host import ram
from finetune_engine.model.facts import load_config
from finetune_engine.model.files import ModelFiles, fetch_config, fetch_weights
from finetune_engine.model.load import load_weights
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import format_bytes

_STORED_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def result_config(folder: RunFolder, spec: Spec) -> Any:
    return load_config(spec, ModelFiles(folder.model_dir, None) if spec.method == "full" else fetch_config(spec))


def open_weights(folder: RunFolder, spec: Spec, progress: Progress) -> Any:
    """The trained weights, or the adapter's unquantised base. They are mapped, so this is cheap until they are read."""
    source = folder.model_dir if spec.method == "full" else fetch_weights(spec, progress).path
    return load_weights(spec, str(source), result_config(folder, spec), torch.float32, None, progress).eval()


def base_dtype(spec: Spec) -> torch.dtype | None:
    """From the base's files where they are on this disk, since a config may misstate it. None if the base is gone."""
    try:
        files = fetch_config(spec)
        declared: torch.dtype | None = load_config(spec, files).dtype
    except InputError:
        return None
    elements: Counter[str] = Counter()
    for path in files.path.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for part in map(file.get_slice, file.keys()):
                elements[part.get_dtype()] += torch.Size(part.get_shape()).numel()
    return _STORED_DTYPES.get(elements.most_common(1)[0][0], declared) if elements else declared


def convert(model: Any, dtype: torch.dtype) -> None:
    """Buffers are left alone, since rotary frequencies must stay exact."""
    _require_memory(sum(p.numel() for p in model.parameters() if p.dtype != dtype) * dtype.itemsize)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def fold_in_adapter(model: Any, folder: RunFolder, progress: Progress) -> Any:
    import peft

    progress("Merging the adapter", None)
    adapted = peft.PeftModel.from_pretrained(model, str(folder.model_dir), torch_device="cpu")
    changed = [layer.get_base_layer() for layer in adapted.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    _require_memory(sum(layer.weight.nbytes for layer in changed))
    return adapted.merge_and_unload().eval()


def _require_memory(needed: int) -> None:
    free = ram()[1] + psutil.swap_memory().free
    if needed > free:
        raise InputError(
            "Not enough memory",
            f"The changed weights take {format_bytes(needed)} of RAM, and {format_bytes(free)} is free.",
            "Close other programs, or copy the run folder to a larger box and export it there; no GPU is needed.",
        )
