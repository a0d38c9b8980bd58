"""Every probe of each command, the most important first."""

from functools import partial

from probes.probe import Case, Probe, Settings
from probes.targets import TARGETS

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
_KERNEL_CASES = [
    Case("1B", "lora", "bf16", "shared"),
    Case("1B", "qlora", "fp16", "shared"),
    Case("1B", "full", "fp32"),
]
_HOST_SYNC_CASES = [Case("1B", "qlora", "bf16", "shared"), Case("1B", "full", "fp16")]
_COMPILING_LIMIT_SECONDS = 300

WORKS = [
    Probe("versions", "probes.commands:versions"),
    Probe("commands", "probes.commands:train_to_export", limit_seconds=400),
    *(
        Probe(
            f"kernels-{case.name}", "probes.kernels:each_matches_plain_path", {"case": case}, _COMPILING_LIMIT_SECONDS
        )
        for case in _KERNEL_CASES
    ),
    *(
        Probe(f"host-syncs-{case.name}", "probes.kernels:step_waits_once", {"case": case}, _COMPILING_LIMIT_SECONDS)
        for case in _HOST_SYNC_CASES
    ),
    *(
        Probe(f"fsdp-{name}", "probes.training:fsdp_matches_one_process", {"settings": settings}, limit_seconds=240)
        for name, settings in _FSDP_SET_UPS.items()
    ),
    *(
        Probe(
            f"streaming-{architecture}",
            "probes.training:savings_match_resident_run",
            {"architecture": architecture, "settings": {"method": method, "precision": precision}},
        )
        for architecture, method, precision in (("llama", "lora", "fp16"), ("qwen3_moe", "qlora", "bf16"))
    ),
    *(
        Probe(f"objective-{case}", "probes.training:objective_matches_across_micro_batches", {"case": case})
        for case in ("dpo", "grpo-beta", "orpo", "kto")
    ),
    *(
        Probe(f"replay-{name}", "probes.training:replay_starts_at_the_base", {"settings": _SET_UPS[name]})
        for name in ("qlora-fp16", "full-bf16")
    ),
    *(
        Probe(f"prompt-loss-{name}", "probes.training:prompt_loss_matches_plain_path", {"settings": _SET_UPS[name]})
        for name in ("qlora-fp16", "full-bf16")
    ),
    Probe("fp16-overflow", "probes.training:overflowing_model_matches_fp32"),
    Probe("doctor", "probes.commands:doctor", limit_seconds=300),
    *(
        Probe(f"train-{name}", "probes.training:learns_and_replies", {"settings": settings})
        for name, settings in _SET_UPS.items()
    ),
    *(
        Probe(f"generation-{name}", "probes.training:batched_generation_matches", {"settings": _SET_UPS[name]})
        for name in ("lora-bf16", "qlora-fp16")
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


def _race(case: Case) -> list[Probe]:
    """Return a probe that times our engine, and one for each peer on the same batches."""
    ours = Probe(f"speed-{case.name}", "probes.speed:ours", {"case": case}, _COMPILING_LIMIT_SECONDS, exclusive=True)
    # An 8B model's activations for 16 examples with the shared prompt would not fit 80 GB.
    unsloth_size = 8 if (case.size, case.data) == ("8B", "shared") else 16
    # Without flash-attn, TRL masks the square of a whole packed row, so shorter rows suit it.
    trl_size = 16 if case.data == "dolly" else 8
    if case.size == "8B":
        trl_size //= 2
    peer = partial(Probe, limit_seconds=200, exclusive=True, after=ours.name)
    return [
        ours,
        peer(
            f"{ours.name}-unsloth",
            "probes.peers:unsloth",
            {"case": case, "micro_batch_size": unsloth_size},
            own_packages="unsloth",
        ),
        peer(f"{ours.name}-trl-liger", "probes.peers:trl_with_liger", {"case": case, "micro_batch_size": trl_size}),
    ]


SPEED = [
    *_race(Case("8B", "qlora", "bf16")),
    *_race(Case("8B", "lora", "bf16", "shared")),
    *_race(Case("0.5B", "full", "bf16")),
    *_race(Case("8B", "qlora", "fp16")),
    *_race(Case("8B", "lora", "bf16")),
    Probe("profile-8b-lora", "probes.speed:profile", {"case": Case("8B", "lora", "bf16")}, 300, exclusive=True),
    Probe("adamw-parts", "probes.adamw:where_the_time_goes", exclusive=True),
    Probe("adamw-speed", "probes.adamw:beats_torch", exclusive=True),
    *_race(Case("8B", "qlora", "bf16", "shared")),
    *_race(Case("0.5B", "full", "bf16", "shared")),
    *_race(Case("8B", "qlora", "fp16", "shared")),
    *_race(Case("0.5B", "full", "fp16")),
    *_race(Case("0.5B", "full", "fp16", "shared")),
    *_race(Case("8B", "lora", "fp16")),
    *_race(Case("8B", "lora", "fp16", "shared")),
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

LARGE = [
    Probe(f"large-{target.name}", "probes.memory:large_model_fits", {"target": target}, 400, exclusive=True)
    for target in TARGETS
]

COMMANDS = {"works": WORKS, "speed": SPEED, "memory": MEMORY, "large": LARGE}
