"""What a rank keeps from step to step: weights, gradients and optimizer state."""

from typing import NamedTuple

from finetune_engine.contract.reports import LinearGroup, ModelFacts
from finetune_engine.contract.spec import Spec

_QUANT_BLOCK = 64


class State(NamedTuple):
    weights: int
    gradients: int
    optimizer: int


def width(spec: Spec) -> int:
    """The bytes of a number in the run's arithmetic."""
    return 2 if spec.precision in ("bf16", "fp16") else 4


def trained_width(spec: Spec) -> int:
    return 2 if spec.has_bf16_weights else 4


def adapted_linears(model: ModelFacts, targets: tuple[str, ...]) -> list[LinearGroup]:
    groups = [group for group in model.linears if group.can_be_adapted]
    if targets == ("all-linear",):
        return groups
    return [group for group in groups if any(f".{group.name}".endswith(f".{name}") for name in targets)]


def trainable_parameters(spec: Spec, model: ModelFacts) -> int:
    if spec.method == "full":
        return model.parameters
    return sum(spec.lora.rank * (g.inputs + g.outputs) * g.count for g in adapted_linears(model, spec.lora.targets))


def quantised_parameters(model: ModelFacts) -> int:
    return sum(group.inputs * group.outputs * group.count for group in model.linears if group.can_be_quantised)


def state_of_a_rank(spec: Spec, model: ModelFacts) -> State:
    trainable, ranks = trainable_parameters(spec, model), spec.world_size
    frozen, scales = frozen_bytes(spec, model)
    if spec.strategy == "zero2":  # Each rank has its share of the fp32 weights, gradients and moments.
        whole = frozen + scales + width(spec) * trainable
        return State(whole, (4 + width(spec)) * trainable // ranks, 12 * trainable // ranks)
    weights, optimizer = trained_width(spec) * trainable, optimizer_bytes(spec, model)
    gradients = (2 if spec.has_bf16_weights and spec.gradient_sum == "bf16" else 4) * trainable
    if spec.strategy == "fsdp":
        if spec.has_bf16_weights and spec.gradient_sum == "fp32":  # Each micro-batch's own stand beside the sums.
            gradients += 2 * trainable
        return State((frozen + weights) // ranks + scales, gradients // ranks, optimizer // ranks)
    return State(frozen + scales + weights, gradients, optimizer)


def optimizer_bytes(spec: Spec, model: ModelFacts) -> int:
    trainable = trainable_parameters(spec, model)
    if spec.optimizer in ("fused", "torch"):
        return (4 if spec.optimizer_state == "bf16" else 8) * trainable
    embedding = model.vocab_size * model.hidden_size if spec.method == "full" else 0
    return 2 * (trainable - embedding) + 8 * embedding


def frozen_bytes(spec: Spec, model: ModelFacts) -> tuple[int, int]:
    """Of the frozen weights, and of their quantisation scales, which FSDP does not split."""
    if spec.method != "qlora":
        return 0 if spec.method == "full" else model.parameters * width(spec), 0
    quantised = quantised_parameters(model)
    scales = 0 if spec.quant.bits == 8 else quantised * (1 if spec.quant.double else 4) // _QUANT_BLOCK
    return quantised * spec.quant.bits // 8 + (model.parameters - quantised) * width(spec), scales
