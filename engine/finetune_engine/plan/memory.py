"""The peak memory of a training step on one device."""

from typing import NamedTuple

from pydantic import BaseModel

from finetune_engine.hardware import DeviceKind
from finetune_engine.plan.launch import ZERO2_BUCKET_ELEMENTS
from finetune_engine.reports import LinearGroup, ModelFacts
from finetune_engine.spec import LOGITS_AT_ONCE, Spec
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
    communication: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(self.model_dump().values())


class _State(NamedTuple):
    """What a rank keeps from step to step."""

    weights: int
    gradients: int
    optimizer: int


def adapted_linears(model: ModelFacts, targets: tuple[str, ...]) -> list[LinearGroup]:
    if targets == ("all-linear",):
        return model.linears
    return [group for group in model.linears if any(f".{group.name}".endswith(f".{name}") for name in targets)]


def trainable_parameters(spec: Spec, model: ModelFacts) -> int:
    if spec.method == "full":
        return model.parameters
    return sum(spec.lora.rank * (g.inputs + g.outputs) * g.count for g in adapted_linears(model, spec.lora.targets))


def estimate_memory(spec: Spec, model: ModelFacts, longest: int, kind: DeviceKind) -> MemoryEstimate:
    """`longest` is the length of the longest example, which runs alone if it is over the budget."""
    tokens = max(longest, min(spec.micro_batch_tokens, -(-spec.batch_size // spec.world_size) * longest))
    state = _State(0, 0, 0) if spec.cpu_offload and kind != "cpu" else _state(spec, model)
    return MemoryEstimate(
        **state._asdict(),
        activations=tokens * _activation_bytes_per_token(spec, model),
        loss=_loss_bytes(spec, model, tokens, kind),
        communication=_communication_bytes(spec, model),
        runtime=_RUNTIME_BYTES,
    )


def offloaded_bytes(spec: Spec, model: ModelFacts) -> int:
    """What a rank keeps in the host's RAM."""
    return sum(_state(spec, model)) if spec.cpu_offload else 0


def _width(spec: Spec) -> int:
    return 2 if spec.precision in ("bf16", "fp16") else 4


def _loss_bytes(spec: Spec, model: ModelFacts, tokens: int, kind: DeviceKind) -> int:
    """The log-probabilities, their gradient and the logits' gradient, each in fp32; and the sum of a head's chunks."""
    if spec.forward == "plain" or kind == "hpu":
        return 12 * tokens * model.vocab_size
    head = model.vocab_size * model.hidden_size * (2 if spec.has_bf16_weights else 4) * (spec.method == "full")
    return 12 * min(tokens * model.vocab_size, LOGITS_AT_ONCE["cpu" if kind == "cpu" else "card"]) + 2 * head


def _state(spec: Spec, model: ModelFacts) -> _State:
    trainable, width, ranks = trainable_parameters(spec, model), _width(spec), spec.world_size
    frozen, scales = _frozen_bytes(spec, model)
    if spec.strategy == "zero2":  # Each rank has its share of the fp32 weights, gradients and moments.
        return _State(frozen + scales + width * trainable, (4 + width) * trainable // ranks, 12 * trainable // ranks)
    weights = (2 if spec.has_bf16_weights else 4) * trainable
    gradients = (2 if spec.has_bf16_weights and spec.gradient_sum == "bf16" else 4) * trainable
    optimizer = _optimizer_bytes(spec, model, trainable)
    if spec.strategy == "fsdp":
        return _State((frozen + weights) // ranks + scales, gradients // ranks, optimizer // ranks)
    # Autocast keeps a 16-bit copy of each fp32 weight for the backward pass.
    copies = 2 * trainable if width == 2 and not spec.has_bf16_weights else 0
    return _State(frozen + scales + weights + copies, gradients, optimizer)


def _optimizer_bytes(spec: Spec, model: ModelFacts, trainable: int) -> int:
    if spec.optimizer in ("fused", "torch"):
        return (4 if spec.optimizer_state == "bf16" else 8) * trainable
    embedding = model.vocab_size * model.hidden_size if spec.method == "full" else 0
    return 2 * (trainable - embedding) + 8 * embedding


def _frozen_bytes(spec: Spec, model: ModelFacts) -> tuple[int, int]:
    """Of the frozen weights, and of their quantisation scales, which FSDP does not split."""
    if spec.method != "qlora":
        return 0 if spec.method == "full" else model.parameters * _width(spec), 0
    quantised = sum(group.inputs * group.outputs * group.count for group in model.linears if group.can_be_quantised)
    scales = 0 if spec.quant.bits == 8 else quantised * (1 if spec.quant.double else 4) // _QUANT_BLOCK
    return quantised * spec.quant.bits // 8 + (model.parameters - quantised) * _width(spec), scales


def _communication_bytes(spec: Spec, model: ModelFacts) -> int:
    if spec.strategy == "zero2":
        return 2 * ZERO2_BUCKET_ELEMENTS * _width(spec)
    if spec.strategy != "fsdp":
        return 0
    # Whole at once: the embeddings and head, a layer and the next; and for a full run, gradients and their copy.
    outer = model.embedding_parameters
    layer = (model.parameters - outer) // model.layers
    gathered = (outer + 2 * layer) * _width(spec) - (3 * layer if spec.method == "qlora" else 0)
    summed_in = 2 if spec.has_bf16_weights else 4
    return gathered + ((outer + layer) * _width(spec) + max(outer, layer) * summed_in) * (spec.method == "full")


def _activation_bytes_per_token(spec: Spec, model: ModelFacts) -> int:
    """A layer keeps what goes into and comes out of each linear, one activation, and two norms' fp32 inputs."""
    through_linears = sum((group.inputs + group.outputs) * group.count for group in model.linears) // model.layers
    widest = max((group.outputs for group in model.linears), default=0)
    layer = _width(spec) * (through_linears + widest) + 8 * model.hidden_size
    checkpointed = spec.checkpointed_layers(model.layers)
    # One layer more stands for the gradients in flight, or for the layer being recomputed.
    return (model.layers - checkpointed + 1) * layer + checkpointed * model.hidden_size * _width(spec)
