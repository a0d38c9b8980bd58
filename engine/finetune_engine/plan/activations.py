"""What one layer holds for a micro-batch, tensor by tensor."""

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.plan.state import adapted_linears, width
from finetune_engine.plan.workload import MicroBatchSize

_BUCKET_PADDING = 1.1
"""Examples of like length attend in one call, padded by 25% of its area at most."""


def stream_width(spec: Spec) -> int:
    """The bytes of a number between the layers. It follows the embeddings, which may be fp32 under autocast."""
    is_autocast = spec.method == "full" and not spec.has_bf16_weights and spec.strategy not in ("fsdp", "zero2")
    return 4 if is_autocast else width(spec)


def kept_by_a_layer(
    spec: Spec, model: ModelFacts, size: MicroBatchSize, longest: int, kind: DeviceKind, remakes: bool
) -> float:
    """From its forward pass until its backward pass. `remakes` leaves out what `forward.remade` makes again."""
    parts, narrow, stream = model.layer_dims, width(spec), stream_width(spec)
    # A norm that is written out keeps its input in fp32 and, for its weight's gradient, the normalised copy.
    norms = parts.plain_norm_width * (4 + stream * (spec.method == "full" and not remakes))
    norms += parts.fused_norm_width * (4 if kind == "cuda" else stream)
    # The activation's own needs; a gate adds both factors of its product, of which one is the activation's result.
    inner = parts.inner_width * (parts.activation_copies + (2 - remakes) * parts.is_gated)
    # Each chosen expert's output, and for its weights' gradients its input and its product too.
    experts = parts.experts_a_token * model.hidden_size * (1 + (spec.method == "full"))
    per_token = norms + narrow * (inner + experts + _linear_inputs(spec, model, remakes))
    return size.tokens * per_token + _attention(spec, model, size, longest, kind)


def working_set(spec: Spec, model: ModelFacts, size: MicroBatchSize, longest: int) -> float:
    """The gradients in flight, at the widest point of a layer's backward pass."""
    parts = model.layer_dims
    scores = 4 * parts.heads * longest * parts.holds_scores
    widest = max(2 * parts.inner_width * width(spec), 2 * scores)
    return size.tokens * (widest + model.hidden_size * stream_width(spec))


def _linear_inputs(spec: Spec, model: ModelFacts, remakes: bool) -> float:
    """Kept only by a layer that is trained or adapted. Siblings such as q, k and v keep one copy between them."""
    is_full, parts = spec.method == "full", model.layer_dims
    groups = model.linears if is_full else adapted_linears(model, spec.lora.targets)
    exits = {g.name.partition(".")[0]: g.name for g in model.linears if g.outputs == model.hidden_size}
    has_dropout = bool(spec.lora.dropout and not is_full)
    copies_each = stream_width(spec) != width(spec) or has_dropout  # Autocast makes a copy for every layer too.
    kept: dict[str, int] = {}
    for group in groups:
        parent = group.name.partition(".")[0]
        is_exit = group.name == exits.get(parent)
        # An exit's input comes from attention or from the activation, and any other's from a norm.
        is_element_wise = not group.is_in_attention if is_exit else parts.has_plain_pre_norms
        if not (remakes and is_element_wise) or has_dropout:
            kept[group.name if copies_each or is_exit else parent] = group.inputs * group.count
    narrow = 0 if is_full else spec.lora.rank * sum(group.count for group in groups)
    in_experts = parts.inner_width if is_full and parts.experts_a_token and not remakes else 0
    return (sum(kept.values()) + narrow) / model.layers + in_experts


def _attention(spec: Spec, model: ModelFacts, size: MicroBatchSize, longest: int, kind: DeviceKind) -> float:
    parts, narrow = model.layer_dims, width(spec)
    padding = _BUCKET_PADDING if size.attended > longest and spec.forward == "packed" else 1
    # A long shared opening is not asked again, and needs a mask. Then only a CPU takes grouped heads as they are.
    is_masked = size.attended > 2 * size.tokens or spec.forward != "packed"
    is_grouped = spec.forward == "packed" and (kind == "cpu" or (spec.precision == "bf16" and not is_masked))
    keys = 2 * (parts.key_width if is_grouped and not parts.holds_scores else parts.query_width) * size.attended
    queries = size.tokens if is_masked else size.attended
    if parts.holds_scores:  # The capped scores and their softmax in fp32, and that again for the product.
        scores = parts.heads * longest * (8 + narrow * (narrow < 4))
        return padding * (narrow * (keys + queries * parts.query_width) + queries * scores)
    return padding * (narrow * (keys + 2 * queries * parts.query_width) + 4 * parts.heads * queries)
