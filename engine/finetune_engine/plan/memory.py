"""The peak memory of a training step on one device: the fullest of its moments, by part."""

import math
from typing import NamedTuple

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.sizes import DDP_BUCKET_ELEMENTS, ZERO2_BUCKET_ELEMENTS, logits_at_once
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.plan.activations import kept_by_a_layer, stream_width, working_set
from finetune_engine.plan.forward import as_it_will_run
from finetune_engine.plan.state import State, frozen_bytes, state_of_a_rank, trainable_parameters, trained_width, width
from finetune_engine.plan.workload import MicroBatchSize, Workload
from finetune_engine.util.units import MIB

CONTEXT_BYTES: dict[DeviceKind, int] = {"cpu": 400 * MIB, "cuda": 600 * MIB, "hpu": 2048 * MIB}
"""What no tensor accounts for: a card's context and kernels; on a CPU, Python and its libraries."""
_BITSANDBYTES_ON_A_CPU_BYTES = 100 * MIB
_COLLECTIVES_BYTES = 300 * MIB
_SLACK: dict[DeviceKind, float] = {"cpu": 0.5, "cuda": 0.15, "hpu": 0.3}
"""What an allocator holds and cannot use, as a share of the memory that comes and goes within a step."""


class MemoryEstimate(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    communication: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def tensors(self) -> int:
        return self.total - self.runtime


class _Moment(NamedTuple):
    """What is alive beside the weights and the optimizer's state."""

    gradients: float
    activations: float
    loss: float
    communication: float


def estimate_memory(spec: Spec, model: ModelFacts, workload: Workload, kind: DeviceKind) -> MemoryEstimate:
    spec = as_it_will_run(spec, model, kind)
    state = State(0, 0, 0) if spec.cpu_offload and kind != "cpu" else state_of_a_rank(spec, model)
    sizes = workload.largest_micro_batches(spec)
    moments = [moment for size in sizes for moment in _moments(spec, model, workload, size, kind, state.gradients)]
    peak = max(moments, key=sum)
    # Gradients that do not exist yet at the peak take the place of activations afterwards, and are shown so.
    late = min(max(0, state.gradients - peak.gradients), peak.activations + peak.loss)
    activations = max(0, peak.activations - late)
    passing = max(moment.activations + moment.loss for moment in moments)
    if (kind, spec.strategy) == ("cpu", "fsdp"):  # There are no holes, since tensors are mapped, but gloo makes copies.
        passing = max(moment.communication for moment in moments)
    runtime = CONTEXT_BYTES[kind] + _SLACK[kind] * passing
    if kind == "cpu":
        runtime += _BITSANDBYTES_ON_A_CPU_BYTES * spec.needs_bitsandbytes
    else:
        runtime += _COLLECTIVES_BYTES * spec.is_distributed
    parts = (peak.gradients + late, state.optimizer, activations, peak.activations + peak.loss - late - activations)
    return MemoryEstimate(state.weights, *map(int, (*parts, peak.communication, runtime)))


def _moments(
    spec: Spec, model: ModelFacts, workload: Workload, size: MicroBatchSize, kind: DeviceKind, gradients: int
) -> list[_Moment]:
    narrow, is_full = width(spec), spec.method == "full"
    recomputed, remakes = (
        spec.checkpointed_layers(model.layers),
        spec.uses_selective_recomputation(on_cpu=kind == "cpu"),
    )
    layer, lean_layer = (kept_by_a_layer(spec, model, size, workload.longest, kind, lean) for lean in (False, remakes))
    boundary = size.tokens * model.hidden_size * stream_width(spec)
    # Autocast keeps a 16-bit copy of each fp32 weight, for the backward pass or in its cache.
    is_cast = narrow < trained_width(spec) and (spec.strategy not in ("fsdp", "zero2") or not is_full)
    casts = narrow * trainable_parameters(spec, model) * is_cast
    kept = (model.layers - recomputed) * lean_layer + recomputed * boundary + casts
    ending = size.tokens * model.hidden_size * (4 + 2 * stream_width(spec))

    table = model.vocab_size * model.hidden_size
    fsdp = _Gathered.of(spec, model) if spec.strategy == "fsdp" else _Gathered(0, 0, 0, 0, 0)
    head_gradient = table * (narrow if spec.strategy in ("fsdp", "zero2") else trained_width(spec)) * is_full
    loss, is_chunked = _loss_bytes(spec, model, size.tokens, workload, kind, head_gradient)
    widest = max((group.inputs * group.outputs for group in model.linears), default=0)
    # A 4-bit weight is unpacked for its product, and a trained one's new gradient stands beside the sum so far.
    unpacked = widest * narrow * (spec.method == "qlora" or (is_full and size.follows_another))
    working = working_set(spec, model, size, workload.longest) + unpacked
    buckets = 2 * ZERO2_BUCKET_ELEMENTS * narrow * (spec.strategy == "zero2")
    earlier = gradients if size.follows_another or spec.strategy == "zero2" else 0
    # A tied table's gradient from the head waits for the one from the embedding; an untied one's is added at once.
    waiting = head_gradient * (model.is_tied or not earlier or spec.strategy == "fsdp")
    in_layers = fsdp.root + 3 * fsdp.layer + fsdp.layer_gradients + buckets
    last_layer = layer if recomputed == model.layers else (layer - lean_layer) / 2  # Remade a half at a time.
    tables = head_gradient * (2 * model.is_tied + (not model.is_tied)) - head_gradient * (not earlier)
    tables += 4 * table * (spec.has_bf16_weights and spec.gradient_sum == "fp32")  # Its copy, to be summed.
    summing = 4 * min(2 * DDP_BUCKET_ELEMENTS, trainable_parameters(spec, model)) * (spec.strategy == "ddp")
    return [
        # The head and the embedding are gathered, each through its buffer.
        _Moment(earlier, 0, 0, 2 * fsdp.root * (1 + (not model.is_tied))),
        # The loss.
        _Moment(earlier, kept + ending, loss, fsdp.root + fsdp.layer + buckets),
        # The head is gathered again.
        _Moment(earlier, kept + ending, head_gradient * is_chunked, 2 * fsdp.root + fsdp.layer),
        # The backward pass of the last layer, and of the first.
        _Moment(earlier, kept + last_layer + working, waiting, in_layers),
        _Moment(gradients, layer + working, head_gradient * model.is_tied * bool(earlier), in_layers),
        # The embedding's gradient, and then the sum over ranks.
        _Moment(gradients, boundary, tables, fsdp.root + fsdp.embedding + buckets),
        _Moment(gradients, 0, 0, summing + fsdp.root_gradients),
    ]


def _loss_bytes(
    spec: Spec, model: ModelFacts, tokens: float, workload: Workload, kind: DeviceKind, head_gradient: float
) -> tuple[float, bool]:
    """Also whether it is taken in chunks.

    The log-probabilities, their gradient and the logits' gradient are alive at once, in fp32. Only the last of them
    is left when the head's gradient is made, beside that of the chunks before.
    """
    share = workload.trained_tokens / workload.tokens / (1 - workload.shared_fraction * (spec.forward == "packed"))
    # Long replies may fill a micro-batch although most tokens are prompts, and the fewer its examples the likelier.
    spread = workload.length_deviation / math.sqrt(workload.mean_length * max(tokens, workload.mean_length))
    logits = tokens * min(1, share * (1 + spread)) * model.vocab_size
    if spec.forward == "plain":
        everywhere = width(spec) * tokens * model.vocab_size
        return max(everywhere + 12 * logits, 2 * everywhere, everywhere + head_gradient), False
    first = min(logits, logits_at_once(kind == "cpu"))
    second = min(logits - first, first)
    peaks = [max(12 * size, width(spec) * size + head_gradient) for size in (first, second)]
    return max(peaks[0], peaks[1] + head_gradient * bool(second)), bool(second)


class _Gathered(NamedTuple):
    """What FSDP makes whole. A unit passes through a buffer of its own size on the way in, and its gradients out."""

    root: float
    embedding: float
    layer: float
    layer_gradients: float
    root_gradients: float

    @classmethod
    def of(cls, spec: Spec, model: ModelFacts) -> "_Gathered":
        narrow, is_full = width(spec), spec.method == "full"
        table = model.vocab_size * model.hidden_size
        trained = (trainable_parameters(spec, model) - model.embedding_parameters * is_full) / model.layers
        frozen = 0 if is_full else (frozen_bytes(spec, model)[0] - model.embedding_parameters * narrow) / model.layers
        gathered_as = narrow if is_full else 4
        reducing = table * (narrow + trained_width(spec) * (1 + 1 / spec.world_size)) * is_full
        return cls(
            root=table * narrow,
            embedding=0 if model.is_tied else table * narrow + reducing,
            layer=frozen + trained * gathered_as,
            layer_gradients=trained * (gathered_as + trained_width(spec)),
            root_gradients=reducing,
        )
