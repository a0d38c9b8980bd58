"""Element-wise results are made again for the backward pass, from tensors that autograd keeps anyway.

That covers an activation function's output, a gate's product and a written-out norm's output: two fifths of what a
Llama layer would keep, for a few cheap passes. The recipes are read from autograd's graph, so no architecture is named.
They cannot know of a change to an intermediate result that is hidden from autograd, as through `.data`.
"""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch


class _Kept:
    """Hooks switch off autograd's own check for changes in place."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    @property
    def result(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise RuntimeError("The model changed a tensor in place that its backward pass needs.")
        return self._tensor


class _Recipe:
    """Its result is shared by all that saved it, and freed with the last of them."""

    def __init__(self, function: Callable[..., torch.Tensor], operands: list["_Kept | _Recipe"]) -> None:
        self._function, self._operands = function, operands

    @cached_property
    def result(self) -> torch.Tensor:
        return self._function(*(operand.result for operand in self._operands))


def remaking() -> torch.autograd.graph.saved_tensors_hooks:
    """A context for a forward pass. A checkpointed layer within it is left to its own hooks."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> _Kept | _Recipe:
    return (tensor._version == 0 and _recipe_for(tensor.grad_fn)) or _Kept(tensor)


def _unpack(packed: _Kept | _Recipe) -> torch.Tensor:
    return packed.result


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
