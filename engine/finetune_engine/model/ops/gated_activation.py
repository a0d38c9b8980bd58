"""SwiGLU and GeGLU, `activation(gate) * up`, in one launch each way, through Liger.

The result is a fifth of what a Llama layer would save, so a second launch recomputes it for the down projection's
backward pass. The reference is the MLP's own forward.
"""

from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import Any, Literal, NamedTuple

import torch

from finetune_engine.model.ops.liger import (
    MAX_ROW_WIDTH,
    Forward,
    LigerModuleKernel,
    is_close,
    output_with_stand_ins,
    sample_rows,
)
from finetune_engine.model.ops.recomputation import local_recomputation, mark_recomputable

Activation = Literal["silu", "gelu_tanh"]

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
}
_SAMPLE_WIDTH = 16


class GatedMlp(NamedTuple):
    """Describes `down(activation(gate(x)) * up(x))`, by the names of the MLP's children."""

    activation: Activation
    inputs: tuple[str, ...]
    """The gate's and the up projection, or one projection whose output is those two halves."""
    down: str


class FusedGatedActivation(LigerModuleKernel):
    name = "fused gated activation"
    liger_module = "swiglu"

    def fused_forward(self, module: torch.nn.Module) -> Forward | None:
        layout = gated_mlp(module)
        return partial(_forward, layout=layout) if layout else None


def gated_mlp(module: torch.nn.Module) -> GatedMlp | None:
    """Return the part that each of a module's children plays, if it is a gated MLP and nothing more."""
    children = dict(module.named_children())
    projections = [name for name, child in children.items() if hasattr(child, "in_features")]
    if len(projections) not in (2, 3):
        return None
    if any(
        name.partition(".")[0] not in projections for name, _ in (*module.named_parameters(), *module.named_buffers())
    ):
        return None
    x = sample_rows(_SAMPLE_WIDTH)
    gate, up = x.flip(-1), x.roll(1, -1)
    for *inputs, down in permutations(projections):
        stand_ins: dict[str, object] = {down: lambda hidden: hidden.roll(2, -1)}
        if len(inputs) == 2:
            stand_ins |= {inputs[0]: lambda x: x.flip(-1), inputs[1]: lambda x: x.roll(1, -1)}
        else:
            stand_ins[inputs[0]] = lambda x: torch.cat([x.flip(-1), x.roll(1, -1)], dim=-1)
        output = output_with_stand_ins(module, x, stand_ins)
        for name, activation in _ACTIVATIONS.items():
            if is_close(output, (activation(gate) * up).roll(2, -1)):
                is_too_wide = children[down].in_features > MAX_ROW_WIDTH  # type: ignore[operator]
                return None if is_too_wide else GatedMlp(name, tuple(inputs), down)
    return None


def _forward(mlp: torch.nn.Module, x: torch.Tensor, *, layout: GatedMlp) -> torch.Tensor:
    """Map [..., hidden] to [..., hidden]. The projections are called as modules, so adapters and hooks still run."""
    projected = [getattr(mlp, name)(x) for name in layout.inputs]
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
    with local_recomputation():
        output: torch.Tensor = getattr(mlp, layout.down)(gated_activation(gate, up, layout.activation))
    return output


def gated_activation(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Map gate and up [..., width] to `activation(gate) * up`. The backward pass writes their gradients over them."""
    output: torch.Tensor = GatedActivation.apply(gate, up, activation)  # type: ignore[no-untyped-call]
    return mark_recomputable(output, partial(_activate, activation))


class GatedActivation(torch.autograd.Function):
    """Keeps only the gate and the up projection: as one tensor if they lie side by side, and otherwise as two."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
        joined = _joined(gate, up) if activation == "silu" else None  # Liger has no GeGLU kernel for joined halves.
        inputs = (gate.contiguous(), up.contiguous()) if joined is None else (joined,)
        ctx.save_for_backward(*inputs)
        ctx.activation = activation
        return _activate(activation, *inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        from liger_kernel.ops import geglu, swiglu

        inputs = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        if len(inputs) == 1:
            grad_joined = swiglu.swiglu_fused_gate_up_backward(*inputs, grad_output, in_place=True)
            grad_gate, grad_up = grad_joined.view(inputs[0].shape).chunk(2, dim=-1)
        else:
            backward = swiglu.swiglu_backward if ctx.activation == "silu" else geglu.geglu_backward
            grad_gate, grad_up = backward(*(tensor.detach() for tensor in inputs), grad_output)
        # Autograd cannot see what Triton writes. Now anything that still needs the old values raises an error.
        torch.autograd.graph.increment_version(inputs)
        return grad_gate, grad_up, None


def _activate(activation: Activation, *inputs: torch.Tensor) -> torch.Tensor:
    """Map contiguous gate and up [..., width], or the two joined [..., 2 * width], to the output [..., width]."""
    from liger_kernel.ops import geglu, swiglu

    if len(inputs) == 1:
        forward = swiglu.swiglu_fused_gate_up_forward
    else:
        forward = swiglu.swiglu_forward if activation == "silu" else geglu.geglu_forward
    output: torch.Tensor = forward(*inputs)[-1]
    return output


def _joined(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor | None:
    """Return the contiguous tensor [..., 2 * width] whose halves gate and up [..., width] are, if there is one."""
    width = gate.shape[-1]
    is_next_to_gate = (
        up.untyped_storage() is gate.untyped_storage()
        and up.stride() == gate.stride()
        and up.storage_offset() == gate.storage_offset() + width
        and gate.stride(-1) == 1
    )
    if not is_next_to_gate:
        return None
    joined = gate.detach().as_strided((*gate.shape[:-1], 2 * width), gate.stride())
    return joined if joined.is_contiguous() else None
