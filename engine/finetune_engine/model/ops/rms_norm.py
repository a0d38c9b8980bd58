"""RMSNorm in one launch each way, through Liger. The reference is the norm's own forward."""

import inspect
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

import torch

from finetune_engine.model.ops.liger import (
    MAX_ROW_WIDTH,
    Forward,
    LigerModuleKernel,
    is_close,
    output_with_stand_ins,
    sample_rows,
)
from finetune_engine.model.ops.recomputation import mark_recomputable


class NormFormula(NamedTuple):
    """Describes `x / sqrt(mean(x ** 2) + eps) * (offset + weight)`."""

    eps: float
    offset: float
    casting: Literal["llama", "gemma"]
    """Liger's names for rounding to the input's dtype before the weight is applied, and after."""

    def reference(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        normalised = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.eps)
        if self.casting == "llama":
            normalised = normalised.to(x.dtype)
        return (normalised * (self.offset + weight.float())).to(x.dtype)


class FusedRmsNorm(LigerModuleKernel):
    name = "fused RMSNorm"
    liger_module = "rms_norm"

    def fused_forward(self, module: torch.nn.Module) -> Forward | None:
        formula = norm_formula(module)
        return partial(_forward, formula=formula) if formula else None


def norm_formula(module: torch.nn.Module) -> NormFormula | None:
    """Return what a module computes, if it is an RMSNorm over the last dimension, with a weight and nothing else."""
    parameter_names = [name for name, _ in module.named_parameters()]
    children, buffers = list(module.children()), list(module.buffers())
    if children or buffers or parameter_names != ["weight"]:
        return None
    shape = module.get_parameter("weight").shape
    takes_one_input = len(inspect.signature(type(module).forward).parameters) == 2  # A gated norm takes its gate too.
    if len(shape) != 1 or shape[0] > MAX_ROW_WIDTH or not takes_one_input:
        return None
    x = sample_rows(shape[0])
    weight = x[0, 1].flip(0)
    output = output_with_stand_ins(module, x, {"weight": weight})
    epsilons = [value for value in vars(module).values() if isinstance(value, float)]
    for eps, offset in product(epsilons, (0.0, 1.0)):
        rounds_late = NormFormula(eps, offset, "gemma")
        if is_close(output, rounds_late.reference(x, weight)):
            rounds_early = NormFormula(eps, offset, "llama")
            x, weight = x.bfloat16(), weight.bfloat16()
            rounded = output_with_stand_ins(module, x, {"weight": weight})
            is_early = isinstance(rounded, torch.Tensor) and torch.equal(rounded, rounds_early.reference(x, weight))
            return rounds_early if is_early else rounds_late
    return None


def _forward(norm: torch.nn.Module, x: torch.Tensor, *, formula: NormFormula) -> torch.Tensor:
    """Map [..., width] to [..., width], in the input's dtype."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction, rms_norm_forward

    shape = x.shape

    def recompute(rows: torch.Tensor, weight: torch.Tensor, _reciprocal_rms: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = rms_norm_forward(rows, weight, *formula, None)[0]
        return output.view(shape)

    # By default Liger writes over the output's gradient, which a residual branch may share.
    in_place = False
    output: torch.Tensor = LigerRMSNormFunction.apply(x, norm.weight, *formula, in_place)
    return mark_recomputable(output, recompute)
