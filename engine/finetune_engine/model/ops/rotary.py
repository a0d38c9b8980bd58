"""The rotary embedding of queries and keys in one launch each way, through Liger.

Liger's strided kernel reads them where they are, as in a joined projection's output, and writes over nothing. The
reference is the model's own `apply_rotary_pos_emb`.
"""

from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType

import torch

from finetune_engine.model.ops.liger import Forward, LigerModuleKernel, is_close, sample_rows

RotaryFunction = Callable[..., tuple[torch.Tensor, torch.Tensor]]
"""Rotates queries and keys [rows, heads, length, head size] by cos and sin [rows or 1, length, width]."""

_FUNCTION_NAME = "apply_rotary_pos_emb"
_SAMPLE_HEAD_SIZE = 16


class FusedRotary(LigerModuleKernel):
    name = "fused rotary embedding"
    liger_module = "rope"

    def fused_forward(self, module: torch.nn.Module) -> Forward | None:
        return _calling_liger(type(module).forward)


def _calling_liger(forward: object) -> FunctionType | None:
    """Return a copy of an attention's forward, with its decorators, that calls Liger in place of the model's function.

    That function is a global of the model's source file. Replacing it there would change every model of this
    architecture in the process, so the copy gets globals of its own instead.
    """
    if not isinstance(forward, FunctionType):
        return None
    names = forward.__globals__
    cells = forward.__closure__ or ()
    if decorated := getattr(forward, "__wrapped__", None):
        if (inner := _calling_liger(decorated)) is None:
            return None
        cells = tuple(CellType(inner) if _holds(cell, decorated) else cell for cell in cells)
    elif _FUNCTION_NAME in forward.__code__.co_names and (own := names.get(_FUNCTION_NAME)) and is_half_rotation(own):
        names = names | {_FUNCTION_NAME: partial(_rotate, own)}
    else:
        return None
    fused = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The decorator never assigned this variable.
        return False


@cache
def is_half_rotation(function: RotaryFunction) -> bool:
    """Return whether a function pairs each of a head's first channels with the one half of `cos`'s width later."""
    queries = sample_rows(3 * _SAMPLE_HEAD_SIZE).view(1, 4, 3, -1).transpose(1, 2)
    keys = queries[:, :2].flip(-1)
    for width in (_SAMPLE_HEAD_SIZE, _SAMPLE_HEAD_SIZE // 2):
        angles = sample_rows(width // 2).repeat(1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        try:
            rotated_queries, rotated_keys = function(queries, keys, cos, sin)
        except Exception:  # A function without partial rotary support raises here, and its model never needs it.
            return width < _SAMPLE_HEAD_SIZE
        for output, x in ((rotated_queries, queries), (rotated_keys, keys)):
            first, second, rest = x.tensor_split([width // 2, width], dim=-1)
            expected = x[..., :width] * cos + torch.cat([-second, first], dim=-1) * sin
            if not is_close(output, torch.cat([expected, rest], dim=-1)):
                return False
    return True


def _rotate(
    own: RotaryFunction,
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate as a `RotaryFunction` does. A call that is unlike the one that was checked goes to the model's own."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    if args or kwargs or (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or cos.requires_grad:
        return own(q, k, cos, sin, *args, **kwargs)
    rows, _, length, _ = q.shape
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    if len(cos) > 1:  # Liger has one table of angles for all rows, so rows with positions of their own are joined.
        q, k = (x.reshape(1, rows * length, *x.shape[2:]) for x in (q, k))
    sequence_dim = 1
    q, k = LigerStridedRopeFunction.apply(q, k, cos.flatten(0, 1), sin.flatten(0, 1), cos.shape[-1], sequence_dim)
    if len(cos) > 1:
        q, k = (x.view(rows, length, *x.shape[2:]) for x in (q, k))
    return q.transpose(1, 2), k.transpose(1, 2)
