"""Element-wise results are made again for the backward pass, from tensors that autograd keeps anyway.

That covers an activation function's output, a gate's product and a written-out norm's output: two fifths of what a
Llama layer would keep, for a few cheap passes. The recipes are read from autograd's graph, so no architecture is named.
"""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch


class _Recipe:
    """Its result is shared by all that saved it, and freed with the last of them."""

    def __init__(self, function: Callable[..., torch.Tensor], operands: list["torch.Tensor | _Recipe"]) -> None:
        self._function, self._operands = function, operands

    @cached_property
    def result(self) -> torch.Tensor:
        return self._function(*map(_unpack, self._operands))


def remaking() -> torch.autograd.graph.saved_tensors_hooks:
    """A context for a forward pass. A checkpointed layer within it is left to its own hooks."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> torch.Tensor | _Recipe:
    is_as_made = tensor.grad_fn is not None and tensor._version == 0
    return (is_as_made and _recipe_for(tensor.grad_fn)) or tensor.detach()


def _unpack(packed: torch.Tensor | _Recipe) -> torch.Tensor:
    return packed.result if isinstance(packed, _Recipe) else packed


def _recipe_for(node: Any) -> _Recipe | None:
    if node is None or (rule := _rule_for(node)) is None:
        return None
    known: weakref.ref[_Recipe] | None = node.metadata.get("recipe")
    if known and (recipe := known()):
        return recipe
    function, names = rule
    operands = []
    for name, (source, _) in zip(names, node.next_functions, strict=True):
        saved: Any = getattr(node, f"_raw_saved_{name}", None)
        operand = saved.data if getattr(saved, "unpack_hook", None) is _unpack else _recipe_for(source)
        if operand is None:
            return None
        operands.append(operand)
    node.metadata["recipe"] = weakref.ref(recipe := _Recipe(function, operands))
    return recipe


def _rule_for(node: Any) -> tuple[Callable[..., torch.Tensor], tuple[str, ...]] | None:
    """The function that made a node's result, and the names of its operands."""
    match node.name():
        case "MulBackward0":
            return torch.mul, ("self", "other")
        case "SiluBackward0":
            return torch.nn.functional.silu, ("self",)
        case "GeluBackward0":
            return partial(torch.nn.functional.gelu, approximate=node._saved_approximate), ("self",)
        case "ViewBackward0":
            return partial(torch.reshape, shape=node._input_metadata[0].shape), ("self",)
        case "ToCopyBackward0":
            return partial(torch.Tensor.to, dtype=node._input_metadata[0].dtype), ("self",)
    return None
