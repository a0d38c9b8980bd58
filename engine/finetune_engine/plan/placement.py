"""A placement spreads a run over devices. This module lists those worth trying, and the settings that cannot work."""

from typing import NamedTuple

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Spec, StrategyName
from finetune_engine.hardware import Machine
from finetune_engine.hardware.torch_build import supports_fp32_gradient_sums
from finetune_engine.plan.learning import Choices
from finetune_engine.plan.state import sums_bf16_gradients_in_fp32
from finetune_engine.util.units import plural

_CPU_PROCESSES = 2
_REASONS: dict[StrategyName, str] = {
    "single": "One device needs no communication.",
    "ddp": "Each device holds the whole model and takes a share of the examples.",
    "fsdp": "Weights, gradients and optimizer state are split over the devices, which saves memory.",
    "zero2": "Gradients and optimizer state are split over the devices, which saves memory.",
}


class Placement(NamedTuple):
    """A strategy, and the number of devices that it uses on each machine."""

    strategy: StrategyName
    devices: int


def candidate_placements(request: Spec, machine: Machine) -> list[Placement]:
    """Return every placement that the user's settings leave open, in rising order of devices."""
    return [
        Placement(strategy, devices)
        for devices in _device_counts(request, machine)
        for strategy in _strategies(request, machine, devices)
    ]


def _device_counts(request: Spec, machine: Machine) -> list[int]:
    if "devices" in request.set_by_user:
        return [request.devices]
    has_set_strategy = "strategy" in request.set_by_user
    if has_set_strategy and request.strategy == "single":
        return [1]
    if machine.kind == "cpu":
        needs_process_group = has_set_strategy or request.cpu_offload
        return [_CPU_PROCESSES if needs_process_group and request.machines == 1 else 1]
    counts = sorted(size for size in _group_sizes(machine) if size <= machine.peers)
    if has_set_strategy and request.machines == 1:  # To ask for DDP, FSDP or ZeRO-2 is to ask for several GPUs.
        return counts[1:] or counts
    return counts


def _strategies(request: Spec, machine: Machine, devices: int) -> list[StrategyName]:
    if "strategy" in request.set_by_user:
        return [request.strategy]
    if request.cpu_offload:
        return ["fsdp"]
    if devices * request.machines == 1:
        return ["single"]
    return ["ddp", "zero2" if machine.kind == "hpu" else "fsdp"]


def choose_placement(choices: Choices, machine: Machine, placement: Placement) -> None:
    """Set the keys that follow from a placement."""
    strategy, devices = placement
    choices.choose("strategy", strategy, _REASONS[strategy])
    if machine.kind == "cpu":
        reason = "There is no GPU." if strategy == "single" else "Processes on the CPU."
    elif devices == 1:
        reason = "The card with the most free memory."
    elif devices == machine.peers:
        reason = "Every card that is like the freest one, and not busy."
    else:
        reason = f"The {devices} cards with the most free memory."
    choices.choose("devices", devices, reason)
    if choices.spec.machines > 1:
        choices.choose(
            "main_address", machine.host.name, "This machine's name, which the others must be able to reach."
        )
        choices.choose("main_port", 29500, "Every machine must know it in advance.")
    if strategy == "zero2":
        choices.choose("optimizer", "torch", "DeepSpeed steps fp32 copies of the weights, with torch's AdamW.")


def refusal(spec: Spec, machine: Machine) -> InputError | None:
    """Return the error for settings that cannot run on this machine, whatever its memory."""
    is_8_bit_base = spec.method == "qlora" and spec.quant.bits == 8
    is_8_bit_adam = "8bit" in spec.optimizer
    fsdp = spec.strategy == "fsdp"
    zero2 = spec.strategy == "zero2"
    gaudi = machine.kind == "hpu"
    gpu_count = len(machine.gpus)
    # Each rule is a condition that cannot work, its cause, and the setting that mends it.
    rules = [
        (
            0 < gpu_count < spec.devices,
            f"devices is {spec.devices}, and this box has {plural(gpu_count, 'card')}.",
            f"devices={gpu_count}",
        ),
        (spec.strategy == "single" and spec.world_size > 1, "strategy=single uses one device.", "strategy=ddp"),
        (spec.cpu_offload and not fsdp, "Only FSDP offloads to the CPU.", "strategy=fsdp"),
        (fsdp and is_8_bit_base, "FSDP cannot split 8-bit weights.", "quant.bits=4"),
        (fsdp and is_8_bit_adam, "bitsandbytes' optimizers cannot step FSDP's shards.", "optimizer=fused"),
        (zero2 and spec.optimizer != "torch", "DeepSpeed handles its own optimizer.", "optimizer=torch"),
        (zero2 and not gpu_count and spec.precision == "fp16", "DeepSpeed has no fp16 on most CPUs.", "precision=fp32"),
        (zero2 and is_8_bit_base, "DeepSpeed cannot train around 8-bit weights.", "quant.bits=4"),
        (
            sums_bf16_gradients_in_fp32(spec) and not supports_fp32_gradient_sums(machine.torch_version),
            "gradient_sum=fp32 with bf16 weights needs torch 2.10 or later, and this box has an older one.",
            "gradient_sum=bf16",
        ),
        (
            gaudi and spec.precision in ("fp16", "tf32"),
            f"Gaudi runs are not made in {spec.precision}.",
            "precision=bf16",
        ),
        (gaudi and is_8_bit_adam, "bitsandbytes has no 8-bit or paged optimizer for Gaudi.", "optimizer=fused"),
        (gaudi and is_8_bit_base, "bitsandbytes has only NF4 for Gaudi.", "quant.bits=4"),
        (gaudi and fsdp, "Intel does not document FSDP2 for Gaudi.", "strategy=zero2"),
        (
            gaudi and spec.devices not in _group_sizes(machine),
            "Gaudis work in groups of 2 or 4, or all together.",
            f"devices={gpu_count}",
        ),
    ]
    for is_broken, cause, remedy in rules:
        if is_broken:
            return InputError("These settings cannot work here", cause, f"Use --set {remedy}.")
    return None


def _group_sizes(machine: Machine) -> set[int]:
    """Return the numbers of GPUs that can form a process group."""
    return {1, 2, 4, len(machine.gpus)} if machine.kind == "hpu" else set(range(1, len(machine.gpus) + 1))
