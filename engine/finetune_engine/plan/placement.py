"""How a run is spread over devices: the strategies worth trying, and what cannot work."""

from finetune_engine.errors import InputError
from finetune_engine.hardware import Box
from finetune_engine.plan.learning import Choices
from finetune_engine.spec import Spec, Strategy
from finetune_engine.units import plural

_CPU_PROCESSES = 2
_REASONS: dict[Strategy, str] = {
    "single": "One device needs no communication.",
    "ddp": "Each device holds the whole model and takes a share of the examples, which is fastest.",
    "fsdp": "Weights, gradients and optimizer state are split over the devices, which saves memory.",
    "zero2": "Gradients and optimizer state are split over the devices, which saves memory.",
}


def candidate_strategies(request: Spec, box: Box) -> list[Strategy]:
    """From the fastest to the smallest."""
    if "strategy" in request.set_by_user:
        return [request.strategy]
    if request.cpu_offload:
        return ["fsdp"]
    if (request.devices if "devices" in request.set_by_user else box.peers) * request.machines == 1:
        return ["single"]
    return ["ddp", "zero2" if box.kind == "hpu" else "fsdp"]


def choose_placement(choices: Choices, box: Box, strategy: Strategy) -> None:
    choices.choose("strategy", strategy, _REASONS[strategy])
    if strategy == "single":
        choices.choose("devices", 1, "The card with the most free memory." if box.gpus else "There is no GPU.")
    elif box.kind == "cpu":
        choices.choose("devices", 1 if choices.spec.machines > 1 else _CPU_PROCESSES, "Processes on the CPU.")
    else:
        count = max(size for size in _group_sizes(box) if size <= box.peers)
        choices.choose("devices", count, "Every card that is like the freest one, and not busy.")
    if choices.spec.machines > 1:
        choices.choose("main_address", box.host.name, "This machine's name, which the others must be able to reach.")
        choices.choose("main_port", 29500, "Every machine must know it in advance.")
    if strategy == "zero2":
        choices.choose("optimizer", "torch", "DeepSpeed steps fp32 copies of the weights, with torch's AdamW.")


def refusal(spec: Spec, box: Box) -> InputError | None:
    """Why these settings cannot run on this box, whatever its memory."""
    is_8_bit_base, is_8_bit_adam = (spec.method, spec.quant.bits) == ("qlora", 8), "8bit" in spec.optimizer
    fsdp, zero2, gaudi = spec.strategy == "fsdp", spec.strategy == "zero2", box.kind == "hpu"
    cards = len(box.gpus)
    rules = [
        (
            0 < cards < spec.devices,
            f"devices is {spec.devices}, and this box has {plural(cards, 'card')}.",
            f"devices={cards}",
        ),
        (spec.strategy == "single" and spec.world_size > 1, "strategy=single uses one device.", "strategy=ddp"),
        (spec.cpu_offload and not fsdp, "Only FSDP offloads to the CPU.", "strategy=fsdp"),
        (fsdp and is_8_bit_base, "FSDP cannot split 8-bit weights.", "quant.bits=4"),
        (fsdp and is_8_bit_adam, "bitsandbytes' optimizers cannot step FSDP's shards.", "optimizer=fused"),
        (zero2 and spec.optimizer != "torch", "DeepSpeed handles its own optimizer.", "optimizer=torch"),
        (zero2 and not cards and spec.precision == "fp16", "DeepSpeed has no fp16 on most CPUs.", "precision=fp32"),
        (zero2 and is_8_bit_base, "DeepSpeed cannot train around 8-bit weights.", "quant.bits=4"),
        (
            gaudi and spec.precision in ("fp16", "tf32"),
            f"Gaudi runs are not made in {spec.precision}.",
            "precision=bf16",
        ),
        (gaudi and is_8_bit_adam, "bitsandbytes has no 8-bit or paged optimizer for Gaudi.", "optimizer=fused"),
        (gaudi and is_8_bit_base, "bitsandbytes has only NF4 for Gaudi.", "quant.bits=4"),
        (gaudi and fsdp, "Intel does not document FSDP2 for Gaudi.", "strategy=zero2"),
        (
            gaudi and spec.devices not in _group_sizes(box),
            "Gaudis work in groups of 2 or 4, or all together.",
            f"devices={cards}",
        ),
    ]
    for is_broken, cause, remedy in rules:
        if is_broken:
            return InputError("These settings cannot work here", cause, f"Use --set {remedy}.")
    return None


def _group_sizes(box: Box) -> set[int]:
    return {1, 2, 4, len(box.gpus)} if box.kind == "hpu" else set(range(1, len(box.gpus) + 1))
