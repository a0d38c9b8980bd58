"""How long a run takes: its arithmetic, the bytes that it moves, the host's time to issue both, and its checkpoints."""

from typing import NamedTuple

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.hardware.gpu_table import card_like
from finetune_engine.plan.forward import as_it_will_run
from finetune_engine.plan.state import frozen_bytes, quantised_parameters, state_of_a_rank, trainable_parameters, width
from finetune_engine.plan.storage import HostNeeds
from finetune_engine.plan.workload import Workload

RANGE = (0.6, 1.8)
"""The true time is expected between these multiples of the estimate."""
_SHARE_OF_PEAK = 0.45
_CORE_OPERATIONS = 45e9
_CPU_BANDWIDTH, _CPU_LINK, _PCIE, _NETWORK = 15e9, 1.5e9, 8e9, 2e9
_SECONDS_TO_ISSUE_A_LAYER = {"full": 0.0012, "lora": 0.0025, "qlora": 0.004}
_EVALUATION_SHARE = 0.1
_SAVED_BYTES_PER_SECOND = 300e6
"""An assumed rate for a cloud disk. It covers writing a file, syncing it and reading it back for its checksum."""


class StepTime(NamedTuple):
    """The seconds of one optimizer step."""

    computation: float
    communication: float

    @property
    def total(self) -> float:
        return self.computation + self.communication

    @property
    def communication_share(self) -> float:
        return self.communication / self.total


def step_seconds(spec: Spec, model: ModelFacts, workload: Workload, machine: Machine) -> float:
    return step_time(spec, model, workload, machine).total


def step_time(spec: Spec, model: ModelFacts, workload: Workload, machine: Machine) -> StepTime:
    spec = as_it_will_run(spec, model, machine.kind)
    rate, bandwidth, link = _speeds(spec, machine)
    tokens, passes, ranks = workload.computed_a_step(spec), workload.micro_batches(spec), spec.world_size
    recomputed = spec.checkpointed_layers(model.layers) / model.layers
    products = 3 if spec.method == "full" else 2
    body = model.parameters - model.embedding_parameters - model.layer_dims.idle_parameters
    attention = model.layers * model.layer_dims.query_width * workload.mean_length
    trained = workload.rows_a_device(spec) * workload.trained_tokens / workload.examples
    operations = 2 * tokens * ((products + recomputed) * body + (3.5 + recomputed) * attention)
    through_the_head = tokens if spec.forward == "plain" else trained
    operations += 2 * through_the_head * products * model.vocab_size * model.hidden_size

    state = state_of_a_rank(spec, model)
    # Each product reads its weights; a quantised one is first written out whole.
    read = model.parameters * width(spec) * (products + recomputed)
    read += quantised_parameters(model) * (0.5 + 2 * width(spec)) * (2 + recomputed) * (spec.method == "qlora")
    on_device = operations / rate + passes * read / bandwidth
    issuing = passes * model.layers * _SECONDS_TO_ISSUE_A_LAYER[spec.method] * (1 + recomputed / 2)
    seconds = max(on_device, issuing) if machine.gpus else on_device + issuing
    seconds += 2 * sum(state[1:]) / (_CPU_BANDWIDTH if spec.cpu_offload else bandwidth)

    sent = trainable_parameters(spec, model) * (2 if spec.has_bf16_weights else 4)
    if spec.strategy == "fsdp":  # Two gathers and a reduction for every micro-batch.
        whole = frozen_bytes(spec, model)[0] + sent
        communication = passes * (2 * whole + sent) * ((ranks - 1) / link + spec.cpu_offload / _PCIE) / ranks
        return StepTime(seconds + issuing / 2, communication)
    return StepTime(seconds, sent * (passes + 1 if spec.strategy == "zero2" else 2) * (ranks - 1) / ranks / link)


def run_seconds(spec: Spec, steps: int, step: StepTime, host: HostNeeds) -> float:
    """Return the time of a whole run: its steps, its evaluations, and the saves that training waits for."""
    seconds = steps * step.total
    best_checkpoints = 0
    if spec.eval_fraction or spec.eval_data:
        seconds *= 1 + _EVALUATION_SHARE
        # The weights are saved whenever the held-out loss improves, which in a healthy run is every time.
        best_checkpoints = -(-steps // (spec.eval_every_steps or steps))
    # The clock is read between steps, and a checkpoint that save_every_steps asks for restarts it.
    checkpoints = min(steps - 1, int(seconds / (60 * spec.save_every_minutes)))
    if spec.save_every_steps:
        checkpoints = max(checkpoints, steps // spec.save_every_steps)
    saved_bytes = checkpoints * host.checkpoint + (best_checkpoints + 1) * host.result
    return seconds + saved_bytes / _SAVED_BYTES_PER_SECOND


def _speeds(spec: Spec, machine: Machine) -> tuple[float, float, float]:
    """Of one device, a second: operations, bytes from its memory, and bytes from its peers."""
    if not machine.gpus:
        emulation = 1 if width(spec) == 4 else 10
        return (
            _CORE_OPERATIONS * machine.host.cores / spec.devices / emulation,
            _CPU_BANDWIDTH / spec.devices,
            _CPU_LINK,
        )
    card = min(
        (card_like(gpu.name, gpu.total_bytes, gpu.has_bf16) for gpu in machine.gpus), key=lambda card: card.tflops
    )
    slower = {"fp32": 8, "tf32": 2 if machine.has_bf16 else 8, "bf16": 1 if machine.has_bf16 else 8, "fp16": 1}[
        spec.precision
    ]
    link = min(card.link * 1e9, _NETWORK) if spec.machines > 1 else card.link * 1e9
    return card.tflops * 1e12 * _SHARE_OF_PEAK / slower, card.bandwidth * 1e9 * 0.8, link
