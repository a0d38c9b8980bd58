"""A model's linear layers, and which of them an adapter joins."""

import re
from collections import Counter
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from finetune_engine.contract.reports import LinearGroup

_NOT_ONE_PRODUCT = re.compile("Router|Grouped")
"""Subclasses of a linear layer that also choose experts, or that hold several matrices."""


def linear_groups(model: Any) -> list[LinearGroup]:
    adaptable = _adaptable(model)
    shapes: Counter[tuple[str, int, int, bool, bool]] = Counter()
    for path, module in _linear_layers(model).items():
        outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        name = ".".join(part for part in path.split(".")[-2:] if not part.isdigit())
        shapes[name, inputs, outputs, type(module) in (torch.nn.Linear, Conv1D), path in adaptable] += 1
    return [
        LinearGroup(name=name, inputs=inputs, outputs=outputs, count=n, can_be_quantised=plain, can_be_adapted=joins)
        for (name, inputs, outputs, plain, joins), n in shapes.items()
    ]


def text_part(model: Any) -> Any:
    """Without its picture and sound encoders."""
    return model.get_submodule(_text_prefix(model).removesuffix("."))


def fused_experts(model: Any) -> list[torch.nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if parameter.ndim == 3 and "expert" in name]


def peft_targets(model: Any, targets: tuple[str, ...]) -> dict[str, Any]:
    """The arguments that make peft adapt just the layers that the planner counted."""
    chosen = {path for path in _adaptable(model) if targets == ("all-linear",) or set(targets) & set(_endings(path))}
    prefix = _text_prefix(model)
    others = (path for path, _ in model.named_modules() if path.startswith(prefix) and path not in chosen)
    taken = {ending for path in others for ending in _endings(path)}
    # Given a bare `down_proj`, peft also adapts every fused expert, at many times the planned memory.
    skipped = 1 if fused_experts(model) else 0
    names = {next((end for end in _endings(path)[skipped:] if end not in taken), path) for path in chosen}
    return {"target_modules": sorted(names), "exclude_modules": f"(?!{re.escape(prefix)}).*" if prefix else None}


def _endings(path: str) -> list[str]:
    """The names by which peft would find it, the shortest first."""
    parts = path.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _linear_layers(model: Any) -> dict[str, Any]:
    head = model.get_output_embeddings()
    return {path: m for path, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head}


def _adaptable(model: Any) -> set[str]:
    prefix = _text_prefix(model)
    # Zamba's blocks share weights, and merging would give each block all the others' adapters too.
    pairs = getattr(model, "all_tied_weights_keys", {}).items()
    tied = {name.removesuffix(".weight") for pair in pairs for name in pair}
    return {
        path
        for path, module in _linear_layers(model).items()
        if path.startswith(prefix)
        and not (path in tied or _NOT_ONE_PRODUCT.search(type(module).__name__) or _ends_a_scan(model, path))
    }


def _ends_a_scan(model: Any, path: str) -> bool:
    """Mamba's kernel takes this layer's weight without calling it, and so would pass an adapter by."""
    parent, _, name = path.rpartition(".")
    return name == "out_proj" and all(hasattr(model.get_submodule(parent), part) for part in ("A_log", "D"))


def _text_prefix(model: Any) -> str:
    """Of the paths that text runs through, in a model that also takes pictures or sound."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next((f"{path}." for path, module in model.named_modules() if path and module is decoder), "")
