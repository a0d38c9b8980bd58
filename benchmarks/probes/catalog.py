"""Every probe of each command, the most important first."""

from probes.probe import Probe, Settings

_SET_UPS: dict[str, Settings] = {
    **{
        f"{method}-{precision}": {"method": method, "precision": precision}
        for precision in ("bf16", "fp16", "fp32")
        for method in ("qlora", "lora", "full")
    },
    "qlora-8bit": {"method": "qlora", "quant.bits": 8},
    "full-tf32": {"method": "full", "precision": "tf32"},
    "bf16-moments": {"method": "full", "optimizer_state": "bf16"},
    "checkpointing": {"method": "full", "gradient_sum": "fp32", "activation_checkpointing": True},
    **{f"adamw-{name}": {"method": "full", "optimizer": name} for name in ("8bit", "paged_8bit", "torch")},
}
_FSDP_SET_UPS: dict[str, Settings] = {
    "full": {"method": "full"},
    "offload-fp16": {"method": "full", "precision": "fp16", "cpu_offload": True},
    "qlora": {"method": "qlora"},
}
_ATTENTION_PRECISIONS = {"default": "bf16", "flash": "bf16", "efficient": "fp16", "math": "fp32"}

WORKS = [
    Probe("versions", "probes.commands:versions"),
    Probe("commands", "probes.commands:train_to_export", limit_seconds=400),
    *(
        Probe(f"fsdp-{name}", "probes.training:fsdp_matches_one_process", {"settings": settings}, limit_seconds=240)
        for name, settings in _FSDP_SET_UPS.items()
    ),
    Probe("doctor", "probes.commands:doctor", limit_seconds=300),
    *(
        Probe(f"train-{name}", "probes.training:learns_and_replies", {"settings": settings})
        for name, settings in _SET_UPS.items()
    ),
    *(
        Probe(f"attention-{name}", "probes.attention:gradients_match", {"backend": name, "precision": precision})
        for name, precision in _ATTENTION_PRECISIONS.items()
    ),
    *(
        Probe(f"resume-{name}", "probes.training:resume_matches_unbroken_run", {"optimizer": name})
        for name in ("fused", "8bit", "paged_8bit")
    ),
    Probe("adamw-matches-pytorch", "probes.adamw:matches_pytorch_version"),
    *(Probe(f"sanitizer-{tool}", "probes.adamw:sanitize", {"tool": tool}) for tool in ("memcheck", "racecheck")),
    Probe("doctor-precision", "probes.commands:compare_precisions"),
    Probe("adamw-stream", "probes.adamw:never_waits_for_its_stream", exclusive=True),
    Probe("adamw-huge-tensor", "probes.adamw:updates_past_32_bit_indices", exclusive=True),
]


def _comparison(name: str, peers: dict[str, Settings], **case: object) -> list[Probe]:
    """Return a probe that times our engine, and one for each of TRL's settings on the same batches."""
    ours = Probe(f"speed-{name}", "probes.speed:ours", case, exclusive=True)
    return [ours] + [
        Probe(f"{ours.name}-{peer}", "probes.speed:trl", case | {"options": options}, exclusive=True, after=ours.name)
        for peer, options in peers.items()
    ]


def _tuned_trl(micro_batch_size: int) -> dict[str, Settings]:
    options = {"gradient_checkpointing": False, "padding_free": True, "per_device_train_batch_size": micro_batch_size}
    return {"trl": options}


SPEED = [
    *_comparison("8b-lora", _tuned_trl(8), size="8B", method="lora", precision="bf16"),
    *_comparison("0.5b-full", _tuned_trl(16) | {"trl-defaults": {}}, size="0.5B", method="full", precision="bf16"),
    Probe("profile-8b-lora", "probes.speed:profile", {"size": "8B", "method": "lora"}, exclusive=True),
    *_comparison("8b-qlora", _tuned_trl(8), size="8B", method="qlora", precision="bf16"),
    *_comparison("0.5b-t4-lora", _tuned_trl(16), size="0.5B", method="lora", precision="fp16", t4_attention=True),
    Probe("adamw-speed", "probes.adamw:beats_torch", exclusive=True),
    Probe("adamw-bf16-quality", "probes.adamw:bf16_matches_fp32", exclusive=True),
]


def _memory(size: str, gpu: str | None, method: str, **settings: object) -> Probe:
    """Return a probe of the plan for `gpu`, or for this machine's own GPU."""
    name = "-".join(["memory", size, gpu or "uncapped", method]).lower()
    arguments = {"size": size, "gpu": gpu, "settings": {"method": method, **settings}}
    return Probe(name, "probes.memory:plan_holds", arguments, exclusive=True)


MEMORY = [
    _memory("8B", "T4", "qlora"),
    _memory("8B", "L4", "lora"),
    _memory("8B", "L4", "qlora"),
    _memory("0.5B", "T4", "full"),
    _memory("1B", "T4", "lora"),
    _memory("1B", "L4", "full"),
    _memory("8B", None, "lora"),
    _memory("8B", None, "full"),
    _memory("1B", None, "qlora"),
    _memory("0.5B", None, "lora", activation_checkpointing=True),
]

COMMANDS = {"works": WORKS, "speed": SPEED, "memory": MEMORY}
