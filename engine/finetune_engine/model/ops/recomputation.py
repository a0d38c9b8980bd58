"""Selective recomputation: element-wise results are recomputed in the backward pass, from tensors saved anyway.

That covers an activation function's output, a gate's product and an unfused norm's output. They are two fifths of what
a Llama layer would save, and cost a few cheap passes. A fused operation joins in through `mark_recomputable`. The
reference is the same model without these hooks.

How a tensor was computed is read from private fields of autograd's graph, so that no architecture has to be named. The
public means do not give this saving. Selective activation checkpointing runs every operator through Python, twice,
and module hooks or a `TorchFunctionMode` never see the casts that autocast makes. A torch that changes those fields is
caught by the probe's gradient check, as is a model that changes a result behind autograd's back, through `.data`.
"""

import contextlib
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd.graph import Node, saved_tensors_hooks

Operation = Callable[..., torch.Tensor]


def selective_recomputation() -> saved_tensors_hooks:
    """Return the context for one forward pass. A checkpointed layer within it keeps its own hooks."""
    return saved_tensors_hooks(_pack, _unpack)


def local_recomputation() -> contextlib.AbstractContextManager[object]:
    """Return a context for selective recomputation in a few operations of a pass that may have no other.

    It changes nothing where hooks are in force already, since it would otherwise override a checkpointed layer's.
    """
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return contextlib.nullcontext() if has_hooks else selective_recomputation()


def mark_recomputable(output: torch.Tensor, operation: Operation) -> torch.Tensor:
    """Declare that a custom autograd function's output is `operation(*ctx.saved_tensors)`, and return the output."""
    if output.grad_fn is not None:
        output.grad_fn.metadata["operation"] = operation  # type: ignore[index]
    return output


class _SavedTensor:
    """A tensor that is saved as usual. Hooks switch off autograd's check for changes in place, so it is done here."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        self._version = tensor._version

    @property
    def value(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError("The model changed a tensor in place that its backward pass needs.")
        return self._tensor


class _RecomputedTensor:
    """A tensor that is recomputed once, for all the nodes that saved it, and is freed with the last of them."""

    def __init__(self, operation: Operation, operands: list["_SavedTensor | _RecomputedTensor"]) -> None:
        self._operation = operation
        self._operands = operands

    @cached_property
    def value(self) -> torch.Tensor:
        return self._operation(*(operand.value for operand in self._operands))


def _pack(tensor: torch.Tensor) -> _SavedTensor | _RecomputedTensor:
    was_changed_in_place = tensor._version > 0
    recomputed = None if was_changed_in_place else _recompute_output_of(tensor.grad_fn)
    return recomputed or _SavedTensor(tensor)


def _unpack(packed: _SavedTensor | _RecomputedTensor) -> torch.Tensor:
    return packed.value


def _recompute_output_of(node: Node | None) -> _RecomputedTensor | None:
    """Return a way to recompute a node's output, if each of its operands is saved or can be recomputed in turn."""
    if node is None:
        return None
    metadata: dict[str, Any] = node.metadata  # type: ignore[assignment]
    existing: _RecomputedTensor | None = metadata["recomputed"]() if "recomputed" in metadata else None
    if existing:
        return existing
    if operation := metadata.get("operation"):
        operands = [_packed_by_us(saved) for saved in node._raw_saved_tensors]  # type: ignore[attr-defined]
    elif known := _forward_operation(node):
        operation, operand_names = known
        operands = [
            _packed_by_us(getattr(node, f"_raw_saved_{name}", None)) or _recompute_output_of(producer)
            for name, (producer, _) in zip(operand_names, node.next_functions, strict=True)
        ]
    else:
        return None
    if not all(operands):
        return None
    recomputed = _RecomputedTensor(operation, list(filter(None, operands)))
    metadata["recomputed"] = weakref.ref(recomputed)
    return recomputed


def _packed_by_us(saved: object) -> _SavedTensor | _RecomputedTensor | None:
    """Return what `_pack` made of one of a node's saved tensors, or None if other hooks or none were in force."""
    return saved.data if getattr(saved, "unpack_hook", None) is _unpack else None  # type: ignore[attr-defined]


def _forward_operation(node: Node) -> tuple[Operation, tuple[str, ...]] | None:
    """Return the operation that a backward node belongs to, and its operands' names, if it is a cheap one."""
    match node.name():
        case "MulBackward0":
            return torch.mul, ("self", "other")
        case "SiluBackward0":
            return torch.nn.functional.silu, ("self",)
        case "GeluBackward0":
            approximate = node._saved_approximate  # type: ignore[attr-defined]
            return partial(torch.nn.functional.gelu, approximate=approximate), ("self",)
        case "ViewBackward0":
            return partial(torch.reshape, shape=node._input_metadata[0].shape), ("self",)
        case "ToCopyBackward0":
            return partial(torch.Tensor.to, dtype=node._input_metadata[0].dtype), ("self",)
    return None
