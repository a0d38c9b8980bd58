"""The time model counts a run's arithmetic, the bytes that it moves, the host's time to launch both, and its saves."""

from typing import NamedTuple

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.sizes import DDP_MIN_BUCKETS, FORWARD_SHARE_OF_A_STEP
from finetune_engine.contract.spec import Method, Spec
from finetune_engine.hardware import Machine
from finetune_engine.hardware.gpu_table import closest_gpu_model
from finetune_engine.plan.estimates.activations import LayerMemory, is_tiled, residual_dtype_bytes, with_actual_forward
from finetune_engine.plan.estimates.memory import (
    estimate_offloaded,
    generated_rows,
    kv_bytes_per_token,
    recurrent_bytes_per_sequence,
)
from finetune_engine.plan.estimates.state import (
    FP32_BYTES,
    compute_dtype_bytes,
    embedding_table_parameters,
    frozen_weight_bytes,
    largest_stage,
    model_state,
    quantised_parameters,
    stages_of,
    trainable_dtype_bytes,
    trainable_parameters,
)
from finetune_engine.plan.estimates.storage import HostNeeds
from finetune_engine.plan.workload import Workload
from finetune_engine.util.units import ceil_div

FLOPS_PER_MULTIPLY_ADD = 2
_ATTENTION_PASSES = 3.5
"""Attention's backward pass costs two and a half times its forward pass."""
_QUANTISED_WEIGHT_BYTES = 0.5
_SECONDS_TO_LAUNCH_A_LAYER = {"full": 0.0012, "lora": 0.0025, "qlora": 0.004}
_SECONDS_TO_LAUNCH_A_PRODUCT = 15e-6
_SECONDS_TO_SAMPLE_A_TOKEN = 2e-5
_EVALUATION_SHARE = 0.1
_MAX_HIDDEN_SHARE = {"ddp": 1 - 1 / DDP_MIN_BUCKETS, "fsdp": 0.5}
"""Computation hides at most this share of the communication. Nothing runs beside DDP's last bucket.

FSDP's share is a cautious assumption, since it prefetches only one layer and its ranks wait for each other at each.
"""

_SHARE_OF_PEAK_FLOPS = 0.45
_SHARE_OF_PEAK_BANDWIDTH = 0.8
_SLOWDOWN_WITHOUT_TENSOR_CORES = 8
_TF32_SLOWDOWN = 2
_CPU_16_BIT_SLOWDOWN = 10
_CPU_BF16_SPEED_UP = 1.5
"""The products are about twice as fast, and the rest of a pass is not."""
_FLOPS_PER_CPU_CORE = 45e9

# These bandwidths are in bytes a second.
_CPU_MEMORY_BANDWIDTH = 15e9
_CPU_LINK_BANDWIDTH = 1.5e9
_PCIE_BANDWIDTH = 8e9
_NETWORK_BANDWIDTH = 2e9
_DISK_BANDWIDTH = 300e6
"""This is assumed of a cloud disk. It covers writing a file and syncing it."""
DISK_READ_BANDWIDTH = 1e9


class Launches(NamedTuple):
    """The kernel launches of one Llama layer, forward and backward."""

    without_kernels: int
    with_kernels: int


LAYER_LAUNCHES: dict[Method, Launches] = {
    "full": Launches(129, 43),
    "lora": Launches(244, 62),
    "qlora": Launches(293, 104),
}
"""`benchmarks/layer_cost.py` counts these on a Llama-3-8B layer in bf16."""


class KernelEstimate(NamedTuple):
    """One device's peak memory and the whole run's time, if every kernel wins its race.

    A kernel can lose, so a plan must fit without any, and decides nothing by this. The saving in time is derived from
    counted launches and bytes, and has not been timed on a GPU.
    """

    peak_bytes: int
    seconds: float


def head_cost_in_layers(spec: Spec, model: ModelFacts, workload: Workload) -> float:
    """Return the output head's arithmetic as a multiple of one layer's. It runs only on the tokens that are trained."""
    layer = (model.parameters - model.embedding_parameters - model.layer_dims.idle_parameters) / model.layers
    trained_tokens = workload.sequences_per_device(spec) * workload.tokens_with_loss(spec) / workload.sequences
    trained_share = min(1, trained_tokens / workload.tokens_per_step(spec))
    return min(trained_share * embedding_table_parameters(model) / layer, model.layers)


def expects_kernels(spec: Spec, model: ModelFacts, machine: Machine) -> bool:
    """Return whether all the kernels will race, and the model's layers are like the Llama layer that was counted."""
    dims = model.layer_dims
    is_like_llama = (
        dims.is_gated
        and dims.has_plain_pre_norms
        and not (dims.holds_scores or dims.experts_per_token or dims.recurrent_state_size)
    )
    is_packed = with_actual_forward(spec, model, machine.capabilities).forward == "packed"
    has_8_bit_base = spec.method == "qlora" and spec.quant.bits == 8
    is_raced = spec.kernels == "auto" and machine.capabilities.has_triton
    return is_raced and is_packed and is_like_llama and not has_8_bit_base


class StepTime(NamedTuple):
    """The seconds of one optimizer step."""

    computation: float
    communication: float
    """This counts only what computation does not hide, and a pipeline's wait for its other stages."""
    transfers: float = 0
    """The wait for streamed layers and offloaded activations."""
    preparation: float = 0
    """The sampling of GRPO's replies, and any forward pass that estimates a KL divergence."""

    @property
    def total(self) -> float:
        return self.computation + self.communication + self.transfers + self.preparation

    @property
    def communication_share(self) -> float:
        return self.communication / self.total


class _DeviceSpeed(NamedTuple):
    """What one device achieves in a second: operations, bytes from its own memory, and bytes from its peers."""

    flops: float
    memory_bandwidth: float
    link_bandwidth: float


def likely_range(seconds: float) -> tuple[float, float]:
    """Return the bounds between which the true time is expected, for an estimate of `seconds`."""
    return seconds * 0.6, seconds * 1.8


class TimeModel:
    """The time of one spec's passes on one machine, on the forward path that the engine is expected to take."""

    def __init__(self, spec: Spec, model: ModelFacts, workload: Workload, machine: Machine) -> None:
        self.spec = spec = with_actual_forward(spec, model, machine.capabilities)
        self.model = model
        self.workload = workload
        self.machine = machine
        self._speed = _gpu_speed(spec, machine) if machine.gpus else _cpu_speed(spec, machine)
        self._host_bandwidth = _PCIE_BANDWIDTH if machine.gpus else _CPU_MEMORY_BANDWIDTH
        self._tokens = workload.tokens_per_step(spec)
        self._micro_batches = workload.micro_batches(spec)
        tokens = self._tokens / self._micro_batches
        self._tiles = tokens / spec.tile_tokens if is_tiled(spec, tokens) else 1
        """A typical micro-batch has this many tiles."""
        layers = largest_stage(spec, model).layers
        self._checkpointed_share = spec.checkpointed_layers(layers) / layers
        self._matmuls = 3 if spec.method == "full" else 2
        """A weight's matrix products: forward, for the input's gradient and, if it is trained, for its own."""
        self._reads = self._matmuls + self._checkpointed_share
        """The same with recomputation. Each product reads its weight once."""
        self._trainable_bytes = trainable_parameters(spec, model) * trainable_dtype_bytes(spec)

    def step(self, *, with_kernels: bool = False) -> StepTime:
        """Return the time of a typical optimizer step."""
        spec, model, speed = self.spec, self.model, self._speed
        arithmetic = self._step_flops(self._checkpointed_share) / speed.flops
        passes = self._micro_batches * self._tiles
        on_device = arithmetic + passes * self._reads * self._weight_traffic_bytes() / speed.memory_bandwidth
        launching = passes * model.layers * _SECONDS_TO_LAUNCH_A_LAYER[spec.method] * (1 + self._checkpointed_share / 2)
        if not (with_kernels and spec.precision == "bf16"):  # Each expert's products are launched one by one.
            products = sum(group.count for group in model.experts) * self._reads
            launching += passes * products * _SECONDS_TO_LAUNCH_A_PRODUCT
        fsdp_hooks = launching / 2 if spec.strategy == "fsdp" else 0  # They run on the host for every layer.
        if with_kernels:
            on_device -= self._traffic_saved_by_kernels() / speed.memory_bandwidth
            launches = LAYER_LAUNCHES[spec.method]
            launching *= launches.with_kernels / launches.without_kernels
        computation = self._computation_seconds(on_device, launching) * self._share_of_slowest_stage()

        # Each stage of a pipeline is idle while a micro-batch passes the others, once on the way and once back.
        communication = self._communication_seconds() + computation * (spec.stages - 1) / self._micro_batches
        if self.machine.gpus:  # A CPU's collectives need the cores that compute.
            # Under DDP only the last backward pass overlaps with them, with the layers that it recomputes.
            overlapping = (1 - 1 / self._reads) / self._micro_batches if spec.strategy == "ddp" else 1
            communication -= min(computation * overlapping, _MAX_HIDDEN_SHARE.get(spec.strategy, 0) * communication)

        transfers = self._transfer_seconds(computation)
        objective = spec.objective_info
        has_pass_for_kl = objective.estimates_divergence or (objective.samples_replies and bool(spec.beta))
        preparation = FORWARD_SHARE_OF_A_STEP * computation * has_pass_for_kl + self._rollout_seconds()
        state = model_state(spec, model)
        optimizer_traffic = 2 * (state.gradients + state.optimizer)  # Each byte is read and written.
        computation += optimizer_traffic / (_CPU_MEMORY_BANDWIDTH if spec.cpu_offload else speed.memory_bandwidth)
        computation += fsdp_hooks
        return StepTime(computation, communication, transfers, preparation)

    def sampling_seconds(self, *, rows: int, passes: int, cached_tokens: float, flops: float) -> float:
        """Return the time of passes that each sample a token for every row, and read the weights and the KV cache.

        Under FSDP every pass also gathers all the weights, and streaming brings the streamed ones from the host.
        """
        cached = cached_tokens * kv_bytes_per_token(self.spec, self.model)
        cached += 2 * recurrent_bytes_per_sequence(self.model)  # A state is both read and written.
        traffic = self._weight_traffic_bytes() + rows * cached
        on_device = flops / self._speed.flops + passes * traffic / self._speed.memory_bandwidth
        layers = self.model.layers * _SECONDS_TO_LAUNCH_A_LAYER[self.spec.method] * FORWARD_SHARE_OF_A_STEP
        computation = self._computation_seconds(on_device, passes * (layers + rows * _SECONDS_TO_SAMPLE_A_TOKEN))
        return passes * self.gather_seconds() + max(computation, passes * self._streaming_seconds())

    def gather_seconds(self) -> float:
        """Return the time in which FSDP gathers every weight once. No other strategy does."""
        if self.spec.strategy != "fsdp":
            return 0
        return (frozen_weight_bytes(self.spec, self.model) + self._trainable_bytes) * self._fsdp_seconds_per_byte()

    def _share_of_slowest_stage(self) -> float:
        layers, head = self.model.layers, self.spec.pipeline_head_cost
        return max(len(one.layers(layers)) + one.is_last * head for one in stages_of(self.spec)) / (layers + head)

    def _computation_seconds(self, on_device: float, launching: float) -> float:
        """A GPU computes while the host launches the next kernels, whereas a CPU has to do both."""
        return max(on_device, launching) if self.machine.gpus else on_device + launching

    def _rollout_seconds(self) -> float:
        """Return the time to sample a step's replies."""
        if not (rows := generated_rows(self.spec, self.workload)):
            return 0
        return self.sampling_seconds(
            rows=rows,
            passes=self.workload.reply_limit * ceil_div(self.workload.sequences_per_device(self.spec), rows),
            cached_tokens=self.workload.mean_length - self.workload.reply_limit / 2,
            flops=self._step_flops(checkpointed_share=0) / self._matmuls,
        )

    def _streaming_seconds(self) -> float:
        """Return the time in which one pass's streamed layers arrive."""
        if not self.spec.stream_layers:
            return 0
        offloaded = estimate_offloaded(self.spec, self.model, self.workload, self.machine)
        from_disk = offloaded.mapped_layers * self.spec.devices / DISK_READ_BANDWIDTH
        return offloaded.pinned_layers / self._host_bandwidth + from_disk

    def _transfer_seconds(self, computation: float) -> float:
        """Return how long a step waits for the host. Layers arrive beside the computation, and activations do not."""
        # The forward pass has the least computation to hide a layer behind, so the two passes are counted apart.
        layers = self._micro_batches * self._streaming_seconds()
        forward = computation / self._reads
        waiting = max(0, layers - forward) + max(0, layers - (computation - forward))
        if self.spec.offload_activations:
            layers_here = self.spec.checkpointed_layers(largest_stage(self.spec, self.model).layers)
            layer_inputs = self._tokens * self.model.hidden_size * layers_here
            waiting += 2 * layer_inputs * residual_dtype_bytes(self.spec, self.model) / self._host_bandwidth
        return waiting

    def _step_flops(self, checkpointed_share: float) -> float:
        """Return one device's operations in a step. A checkpointed layer runs its forward pass a second time."""
        spec, model, workload = self.spec, self.model, self.workload
        active_parameters = model.parameters - model.embedding_parameters - model.layer_dims.idle_parameters
        attention_forward = model.layers * model.layer_dims.query_width * workload.mean_length
        linears_per_token = (self._matmuls + checkpointed_share) * active_parameters
        if self._tiles > 1:  # Each tile of an MLP is recomputed as well.
            attention = sum(one.parameters for one in model.linears if one.is_in_attention)
            linears_per_token += active_parameters - attention
        attention_per_token = (_ATTENTION_PASSES + checkpointed_share) * attention_forward
        in_layers = self._tokens * (linears_per_token + attention_per_token)

        trained_tokens = workload.sequences_per_device(spec) * workload.tokens_with_loss(spec) / workload.sequences
        head_tokens = self._tokens if spec.forward == "plain" else trained_tokens
        in_head = head_tokens * self._matmuls * model.vocab_size * model.hidden_size
        return FLOPS_PER_MULTIPLY_ADD * (in_layers + in_head)

    def _weight_traffic_bytes(self) -> float:
        """Return the bytes that reading every weight once moves. A quantised one is first written out whole."""
        compute_bytes = compute_dtype_bytes(self.spec)
        dequantising = quantised_parameters(self.spec, self.model) * (_QUANTISED_WEIGHT_BYTES + 2 * compute_bytes)
        return self.model.parameters * compute_bytes + dequantising

    def _traffic_saved_by_kernels(self) -> float:
        """Return a step's bytes of activations that fused kernels never store, each of which is written and read once.

        Temporaries are not counted, so the true saving is larger.
        """
        device = self.machine.capabilities
        plain = LayerMemory(self.spec, self.model, device).saved_per_token(is_selective=False)
        fused = LayerMemory(self.spec, self.model, device, with_kernels=True).saved_per_token(is_selective=False)
        return 2 * (plain - fused) * self.model.layers * self._tokens

    def _communication_seconds(self) -> float:
        """Return a step's time in collectives. An all-gather or a reduce-scatter moves all but the rank's own shard."""
        if self.spec.strategy == "fsdp":
            # Each micro-batch gathers all the weights twice. It also reduces its gradients, unless they are held.
            reductions = 1 if self.spec.holds_unsharded_gradients else self._micro_batches
            reducing = reductions * self._trainable_bytes * self._fsdp_seconds_per_byte()
            return 2 * self._micro_batches * self.gather_seconds() + reducing
        # ZeRO-2 reduces after each micro-batch and gathers once. DDP's all-reduce is a reduce-scatter and a gather.
        collectives = self._micro_batches + 1 if self.spec.strategy == "zero2" else 2
        ranks = self.spec.world_size
        seconds_per_byte = collectives * (ranks - 1) / ranks / self._speed.link_bandwidth
        if self.spec.stages == 1:
            return self._trainable_bytes * seconds_per_byte
        # A pipeline's hidden states go there and back through the hosts, and only its tables' gradients are summed.
        hidden_states = self._tokens * self.model.hidden_size * residual_dtype_bytes(self.spec, self.model)
        tables = self.model.embedding_parameters * trainable_dtype_bytes(self.spec) * (self.spec.method == "full")
        return 2 * hidden_states / _CPU_LINK_BANDWIDTH + tables * seconds_per_byte

    def _fsdp_seconds_per_byte(self) -> float:
        from_the_host = self.spec.cpu_offload / _PCIE_BANDWIDTH
        return ((self.spec.world_size - 1) / self._speed.link_bandwidth + from_the_host) / self.spec.world_size


def run_seconds(spec: Spec, steps: int, step: StepTime, host: HostNeeds, copy_room: float) -> float:
    """Return the time from a run's first step on: its steps, its evaluations, and the saves that training waits for.

    A checkpoint of up to `copy_room` bytes is written in the background.
    """
    seconds = steps * step.total
    best_checkpoints = 0
    if spec.has_held_out_data:
        seconds *= 1 + _EVALUATION_SHARE
        # The weights are saved whenever the held-out loss improves, which in a healthy run is every time.
        best_checkpoints = ceil_div(steps, spec.eval_every_steps or steps)
    # The clock is read between steps, and a checkpoint that save_every_steps asks for restarts it.
    checkpoints = min(steps - 1, int(seconds / (60 * spec.save_every_minutes)))
    if spec.save_every_steps:
        checkpoints = max(checkpoints, steps // spec.save_every_steps)
    # DeepSpeed writes its own files, from the live state.
    saves = [(checkpoints, host.checkpoint, spec.strategy != "zero2" and host.checkpoint <= copy_room)]
    saves.append((best_checkpoints, host.result, host.result <= copy_room))
    in_background = sum(count * size for count, size, is_background in saves if is_background)
    in_foreground = sum(count * size for count, size, is_background in saves if not is_background) + host.result
    # Training pauses for each copy to RAM. One write runs at a time, so a slow disk holds it up all the same.
    overlapped = max(seconds, in_background / _DISK_BANDWIDTH)
    return overlapped + in_background / _PCIE_BANDWIDTH + in_foreground / _DISK_BANDWIDTH


def device_flops(spec: Spec, machine: Machine) -> float:
    """Return the arithmetic that one device does in a second of training."""
    return (_gpu_speed if machine.gpus else _cpu_speed)(spec, machine).flops


def _cpu_speed(spec: Spec, machine: Machine) -> _DeviceSpeed:
    """Return the speed of one of the processes that share the CPU."""
    slowdown: float = 1 if compute_dtype_bytes(spec) == FP32_BYTES else _CPU_16_BIT_SLOWDOWN
    if spec.precision == "bf16" and machine.host.has_bf16:
        slowdown = 1 / _CPU_BF16_SPEED_UP
    return _DeviceSpeed(
        flops=_FLOPS_PER_CPU_CORE * machine.host.cores / spec.devices / slowdown,
        memory_bandwidth=_CPU_MEMORY_BANDWIDTH / spec.devices,
        link_bandwidth=_CPU_LINK_BANDWIDTH,
    )


def _gpu_speed(spec: Spec, machine: Machine) -> _DeviceSpeed:
    """Return the speed of the slowest GPU, which the others wait for."""
    table_entries = (
        closest_gpu_model(gpu.name, gpu.total_bytes, machine.backend.capabilities(gpu.capability).has_bf16)
        for gpu in machine.gpus
    )
    slowest = min(table_entries, key=lambda gpu_model: gpu_model.tflops)
    if spec.precision == "fp16" or (spec.precision == "bf16" and machine.capabilities.has_bf16):
        slowdown = 1
    elif spec.precision == "tf32" and machine.capabilities.has_tf32:
        slowdown = _TF32_SLOWDOWN
    else:
        slowdown = _SLOWDOWN_WITHOUT_TENSOR_CORES
    link_bandwidth = slowest.link * 1e9
    if spec.machines > 1:
        link_bandwidth = min(link_bandwidth, _NETWORK_BANDWIDTH)
    return _DeviceSpeed(
        flops=slowest.tflops * 1e12 * _SHARE_OF_PEAK_FLOPS / slowdown,
        memory_bandwidth=slowest.bandwidth * 1e9 * _SHARE_OF_PEAK_BANDWIDTH,
        link_bandwidth=link_bandwidth,
    )
