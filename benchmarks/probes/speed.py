"""Probes that time and profile our engine, with new shapes at every step. peers.py times the others."""

import json
import random
from dataclasses import asdict

import torch

from probes import engine, inputs, measures
from probes.attention import backends_in, t4_kernels
from probes.probe import Case, Context, Metrics
from probes.weights import random_weights
from trl_side import LORA_ALPHA, LORA_RANK

_LEARNING_RATE = 1e-5
_TIMED_STEPS = 30
_PROFILED_STEPS = 2
_OPERATORS_SHOWN = 8
_SHARED_PROMPT_LENGTH = 500


def _length_like_dolly(generator: random.Random) -> int:
    return min(1200, int(generator.lognormvariate(5.2, 0.8)) + 20)


def _length_after_shared_prompt(generator: random.Random) -> int:
    return generator.randint(40, 200)


def plan_long_run(context: Context, case: Case, steps: int, layers: int | None = None) -> engine.Run:
    """Plan a run that is long enough to repay compiling, on data that lasts `steps` without repeating."""
    model = inputs.weightless_model(context, case.size, layers)
    if case.data == "dolly":
        data = inputs.varied_data(context, steps, _length_like_dolly)
    else:
        data = inputs.varied_data(context, steps, _length_after_shared_prompt, _SHARED_PROMPT_LENGTH)
    settings = {
        "method": case.method,
        "precision": case.precision,
        "batch_size": inputs.BATCH_SIZE,
        "max_steps": steps if context.is_dry_run else 100_000,  # A CPU dry run has no time to compile.
        "learning_rate": _LEARNING_RATE,
        "schedule": "constant",
        "warmup_steps": 0,
        "weight_decay": 0,
        "lora.rank": LORA_RANK,
        "lora.alpha": LORA_ALPHA,
    }
    return engine.plan(context.folder / "run", model, data, settings)


def ours(context: Context, case: Case) -> Metrics:
    """Time our engine, and leave its batches, initial adapter and steps for the peers."""
    step_count = measures.warmup_steps(context) + (1 if context.is_dry_run else _TIMED_STEPS)
    run = plan_long_run(context, case, step_count)
    models: list[torch.nn.Module] = []

    def save_initial_adapter(step: int) -> None:
        if step == 1:  # B starts at zero, so the first step leaves A as it was.
            matrices = {name: value.detach().cpu() for name, value in models[0].named_parameters() if "lora_A" in name}
            torch.save(matrices, context.folder / "lora_A.pt")

    with random_weights(context.device, models.append), t4_kernels(case.has_t4_kernels):
        steps = engine.train(run, context.device, save_initial_adapter, abandon_after=step_count)
    assert all(step.grad_norm for step in steps), f"A step was skipped: {steps}"
    batches = engine.batches(run, step_count)
    tokens = [sum(len(example["input_ids"]) for example in batch) for batch in batches]
    assert tokens == [step.tokens for step in steps], "The batches for the peers are not the ones that were trained on."
    record = {
        "batches": batches,
        "steps": [asdict(step) for step in steps],
        "learning_rate": _LEARNING_RATE,
    }
    (context.folder / "ours.json").write_text(json.dumps(record))
    return measures.training_metrics(context, steps) | {
        "planned_tokens_per_second": round(sum(tokens) / len(steps) / run.step_seconds),
        "distinct_step_lengths": len(set(tokens)),
        "kernels": engine.read_kernels(run),
        "kernel_speedups": engine.read_kernel_speedups(run),
        "notices": engine.read_notices(run.path),
    }


def profile(context: Context, case: Case) -> Metrics:
    """Profile two steps after the warm-up, and report each leading operator's share of the device's time."""
    warmup_steps = measures.warmup_steps(context) + 1
    step_count = warmup_steps + _PROFILED_STEPS
    run = plan_long_run(context, case, step_count)
    schedule = torch.profiler.schedule(wait=warmup_steps - 1, warmup=1, active=_PROFILED_STEPS, repeat=1)
    with random_weights(context.device), torch.profiler.profile(schedule=schedule) as profiler:
        engine.train(run, context.device, lambda _: profiler.step(), abandon_after=step_count)
    microseconds = {
        event.key: event.self_cpu_time_total if context.is_dry_run else event.self_device_time_total
        for event in profiler.key_averages()
        # A GPU's kernels are listed both by themselves and under the operators that launched them.
        if event.device_type == torch.autograd.DeviceType.CPU and not event.key.startswith("ProfilerStep")
    }
    total = sum(microseconds.values())
    leading = sorted(microseconds, key=microseconds.__getitem__, reverse=True)[:_OPERATORS_SHOWN]
    metrics: Metrics = {"busy_seconds_per_step": round(total / 1e6 / _PROFILED_STEPS, 3)}
    metrics["attention"] = backends_in(profiler)
    return metrics | {name: round(microseconds[name] / total, 3) for name in leading}
