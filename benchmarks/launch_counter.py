"""Runs a model without computing it, and counts the work that it would give a GPU.

A launch is a Triton kernel, or an ATen or bitsandbytes operator other than a view or an allocation. An operator counts
once even where CUDA takes several kernels for it, as for attention's backward pass. The exception is `gemm_4bit`, which
counts as the operators that it calls. Tensors are on the CPU, where autocast works, and their pages are never touched.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_MAX_COMPUTED_ELEMENTS = 2**16
"""Smaller tensors are really computed, since the engine reads some of them, such as indices and a kernel's samples."""


class LaunchCounter(TorchDispatchMode):
    """Within this context, operators on large tensors only allocate their results, and Triton kernels do nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._triton_patch = mock.patch.object(
            JITFunction, "run", lambda kernel, *_, **__: self.launches.update([f"triton:{kernel.__name__}"])
        )
        self.reset()

    def __enter__(self) -> Self:
        self._triton_patch.start()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._triton_patch.stop()

    def reset(self) -> None:
        self.launches: Counter[str] = Counter()
        self._allocated: dict[StorageWeakRef, int] = {}

    def live_bytes(self) -> int:
        """Return the bytes that were allocated since the last reset, and that something still holds."""
        gc.collect()
        return sum(size for storage, size in self._allocated.items() if not storage.expired())

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if operator.is_view or name in _UNMARKED_VIEWS:
            return operator(*args, **kwargs)
        if name in _ALLOCATIONS:
            result = operator(*args, **kwargs)
        else:
            self.launches.update(_launches_of(name, args, kwargs))
            result = _run_unless_large(operator, args, kwargs)
        if not operator._schema.is_mutable:
            for tensor in _tensors_in(result):
                self._allocated[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result


def _launches_of(name: str, args: Sequence[object], kwargs: dict[str, object]) -> list[str]:
    if name != "gemm_4bit":
        return [name]
    # This is what bitsandbytes does on CUDA for more than 1,536 tokens. For fewer, it may have one fused kernel.
    has_quantised_scales = len(_tensors_in((args, kwargs))) > 4
    return ["dequantize_4bit", "mm", *(["dequantize_blockwise", "add"] if has_quantised_scales else [])]


def _run_unless_large(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Return an operator's result, or uninitialised tensors of its shapes if it is large or needs a GPU."""
    if all(tensor.numel() < _MAX_COMPUTED_ELEMENTS for tensor in _tensors_in((args, kwargs))):
        with contextlib.suppress(NotImplementedError):
            return operator(*args, **kwargs)
    if operator._schema.is_mutable:
        return kwargs.get("out", args[0]) if operator._schema.returns else None
    args, kwargs = _empty_like_on("meta", (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    return _empty_like_on("cpu", operator(*args, **kwargs))


def _empty_like_on(device: str, tree: object) -> Any:
    return tree_map_only(
        torch.Tensor, lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device), tree
    )


def _tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
