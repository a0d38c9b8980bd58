"""The peak memory of a training step on one device."""

from pydantic import BaseModel

from finetune_engine.reports import LinearGroup, ModelFacts
from finetune_engine.spec import Spec
from finetune_engine.units import GIB

_RUNTIME_BYTES = GIB
"""The CUDA context and its libraries' workspaces; on a CPU, Python and the imported libraries."""
_QUANT_BLOCK = 64


class MemoryEstimate(BaseModel):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(self.model_dump().values())


def adapted_linears(model: ModelFacts, targets: tuple[str, ...]) -> list[LinearGroup]:
    if targets == ("all-linear",):
        return model.linears
    return [group for group in model.linears if any(f".{group.name}".endswith(f".{name}") for name in targets)]


def trainable_parameters(spec: Spec, model: ModelFacts) -> int:
    if spec.method == "full":
        return model.parameters
    return sum(spec.lora.rank * (g.inputs + g.outputs) * g.count for g in adapted_linears(model, spec.lora.targets))


def estimate_memory(spec: Spec, model: ModelFacts, longest: int) -> MemoryEstimate:
    """`longest` is the length of the longest example, which runs alone if it is over the budget."""
    tokens = max(longest, min(spec.micro_batch_tokens, spec.batch_size * longest))
    width = 2 if spec.precision in ("bf16", "fp16") else 4
    trainable = trainable_parameters(spec, model)
    # Autocast keeps a 16-bit copy of each fp32 weight for the backward pass.
    weight = 2 if spec.has_bf16_weights else 4 + 2 * (width == 2)
    return MemoryEstimate(
        weights=_frozen_bytes(spec, model, width) + weight * trainable,
        gradients=(2 if spec.has_bf16_weights and spec.gradient_sum == "bf16" else 4) * trainable,
        optimizer=_optimizer_bytes(spec, model, trainable),
        activations=tokens * _activation_bytes_per_token(spec, model, width),
        # The log-probabilities, their gradient and the logits' gradient, each in fp32.
        loss=tokens * model.vocab_size * 12,
        runtime=_RUNTIME_BYTES,
    )


def _optimizer_bytes(spec: Spec, model: ModelFacts, trainable: int) -> int:
    if spec.optimizer in ("fused", "torch"):
        return (4 if spec.optimizer_state == "bf16" else 8) * trainable
    embedding = model.vocab_size * model.hidden_size if spec.method == "full" else 0
    return 2 * (trainable - embedding) + 8 * embedding


def _frozen_bytes(spec: Spec, model: ModelFacts, width: int) -> int:
    if spec.method != "qlora":
        return 0 if spec.method == "full" else model.parameters * width
    quantised = sum(group.inputs * group.outputs * group.count for group in model.linears)
    each = 1 if spec.quant.bits == 8 else 0.5 + (1 if spec.quant.double else 4) / _QUANT_BLOCK
    return int(quantised * each) + (model.parameters - quantised) * width


def _activation_bytes_per_token(spec: Spec, model: ModelFacts, width: int) -> int:
    """A layer keeps what goes into and comes out of each linear, one activation, and two norms' fp32 inputs."""
    through_linears = sum((group.inputs + group.outputs) * group.count for group in model.linears) // model.layers
    widest = max((group.outputs for group in model.linears), default=0)
    layer = width * (through_linears + widest) + 8 * model.hidden_size
    checkpointed = spec.checkpointed_layers(model.layers)
    # One layer more stands for the gradients in flight, or for the layer being recomputed.
    return (model.layers - checkpointed + 1) * layer + checkpointed * model.hidden_size * width
