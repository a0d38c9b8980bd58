"""Activation checkpointing, whose saved layer inputs may wait in host memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.spec import Spec
from finetune_engine.model.base import Model
from finetune_engine.model.structure.linears import text_part
from finetune_engine.model.weights.host_memory import HostCopy


def set_activation_checkpointing(model: Model, spec: Spec) -> None:
    """Have as many of the first layers recomputed in the backward pass as the spec asks for, on each stage."""
    if not spec.activation_checkpointing:
        return
    inner = model.model.get_base_model() if model.has_adapter else model.model
    if not inner.supports_gradient_checkpointing:
        cause = f"{type(inner).__name__} does not support it."
        raise FinetuneError("No activation checkpointing", cause, "Set activation_checkpointing=false.")
    # transformers is renaming this method.
    enable = getattr(inner, "activation_checkpointing_enable", None) or inner.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # A tower for pictures or sound has such layers too, and may come first.
    layers = [module for module in text_part(inner).modules() if isinstance(module, GradientCheckpointingLayer)]
    if model.split:
        layers = [layers[number] for number in model.split.own_layers]
    for layer in layers[spec.checkpointed_layers(len(layers)) :]:
        layer.gradient_checkpointing = False
    if spec.offload_activations:
        for layer in layers:
            layer._gradient_checkpointing_func = _checkpoint_on_host


def _checkpoint_on_host(layer: Callable[..., object], *inputs: torch.Tensor) -> object:
    """Checkpoint a layer, and keep its hidden states on the host until it is recomputed.

    The copies share the stream of the computation. They take a few percent of a layer's time, and cannot race with it.
    """
    if not inputs:
        return checkpoint(layer, use_reentrant=False)
    # The hooks live as long as the graph does, so they must not refer to the hidden states themselves.
    with saved_tensors_hooks(partial(_to_host, inputs[0].shape), partial(_to_device, inputs[0].device)):
        return checkpoint(layer, *inputs, use_reentrant=False)


def _to_host(hidden_shape: torch.Size, tensor: torch.Tensor) -> HostCopy | torch.Tensor:
    return HostCopy.pinned(tensor, tensor.device) if tensor.shape == hidden_shape else tensor.detach()


def _to_device(device: torch.device, saved: HostCopy | torch.Tensor) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    return saved.copy_to(torch.empty(saved.shape, dtype=saved.dtype, device=device))
