"""Probes that time our engine and TRL on the same weights and batches, with new shapes at every step."""

import json
import math
import random
from dataclasses import asdict

import torch
import transformers

from probes import engine, inputs
from probes.attention import backends_in, only_backend
from probes.memory import peak_gib
from probes.probe import Context, Figures, Settings

_WARMUP_STEPS = 3
_PROFILED_STEPS = 2
_OPERATORS_SHOWN = 8


def _length_like_dolly(generator: random.Random) -> int:
    return min(1200, int(generator.lognormvariate(5.2, 0.8)) + 20)


def _plan(context: Context, size: str, steps: int, settings: Settings) -> engine.Run:
    model = inputs.weightless_model(context, size)
    data = inputs.varied_data(context, steps, _length_like_dolly)
    settings = {"batch_size": inputs.BATCH_SIZE, "max_steps": steps, "learning_rate": 1e-5, **settings}
    return engine.plan(context.folder / "run", model, data, settings | {"lora.rank": 16, "lora.alpha": 32})


def _tokens_per_second(tokens: list[int], ended_at: list[float]) -> float:
    """Return the rate by the wall clock, after the warm-up. Both lists have an item for each step."""
    return sum(tokens[_WARMUP_STEPS:]) / (ended_at[-1] - ended_at[_WARMUP_STEPS - 1])


def ours(context: Context, size: str, method: str, precision: str, t4_attention: bool = False) -> Figures:
    """Time our engine, and leave its batches, initial adapter and steps for `trl`."""
    timed_steps = 1 if context.is_rehearsal else 30
    run = _plan(context, size, _WARMUP_STEPS + timed_steps, {"method": method, "precision": precision})
    models: list[torch.nn.Module] = []

    def save_initial_adapter(step: int) -> None:
        if step == 1:  # B starts at zero, so the first step leaves A as it was.
            matrices = {name: value.detach() for name, value in models[0].named_parameters() if "lora_A" in name}
            torch.save(matrices, context.folder / "lora_A.pt")

    with inputs.random_weights(context.device, models.append), only_backend("efficient" if t4_attention else "default"):
        steps = engine.train(run, context.device, save_initial_adapter, save=False)
    assert all(step.grad_norm for step in steps), f"A step was skipped: {steps}"
    record = {"batches": engine.batches(run), "steps": [asdict(step) for step in steps]}
    (context.folder / "ours.json").write_text(json.dumps(record))
    tokens = [step.tokens for step in steps]
    rate = _tokens_per_second(tokens, [step.ended_at for step in steps])
    return {
        "tokens_per_second": round(rate),
        "planned_tokens_per_second": round(sum(tokens) / len(steps) / run.step_seconds),
        "peak_gib": peak_gib(context),
        "distinct_step_lengths": len(set(tokens)),
    }


def trl(
    context: Context, size: str, method: str, precision: str, options: Settings, t4_attention: bool = False
) -> Figures:
    """Time TRL with these `SFTConfig` options, and check that its first step's loss and gradient norm are ours."""
    import trl_side

    record = json.loads((context.earlier_folder / "ours.json").read_text())
    our_steps = [engine.Step(**step) for step in record["steps"]]
    job = {
        "model": str(inputs.weightless_model(context, size)),
        "method": method,
        "precision": precision,
        "batch_size": inputs.BATCH_SIZE,
        "examples": [example for batch in record["batches"] for example in batch],
        "settings": {"train_sampling_strategy": "sequential", "shuffle_dataset": False, "learning_rate": 1e-5}
        | {"logging_steps": 1, **options},
    }
    models: list[torch.nn.Module] = []

    class LoadOurAdapter(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            for name, matrix in torch.load(context.earlier_folder / "lora_A.pt").items():
                models[0].get_parameter(name).data.copy_(matrix)

    with inputs.random_weights(context.device, models.append), only_backend("efficient" if t4_attention else "default"):
        measured = trl_side.train(job, [LoadOurAdapter()])
    tokens = [step.tokens for step in our_steps]
    rate = _tokens_per_second(tokens, measured["steps_ended_at"])
    our_rate = _tokens_per_second(tokens, [step.ended_at for step in our_steps])
    first = measured["logs"][0]
    loss_ratio = our_steps[0].loss / first["loss"]
    # In fp16, TRL's first step may overflow while its loss scale settles, and then it has no norm to compare.
    overflowed = precision == "fp16" and not math.isfinite(first["grad_norm"])
    norm_ratio = None if overflowed else round(our_steps[0].grad_norm / first["grad_norm"], 4)
    figures: Figures = {
        "tokens_per_second": round(rate),
        "our_speedup": round(our_rate / rate, 2),
        "peak_gib": peak_gib(context),
        "loss_ratio": round(loss_ratio, 4),
        "grad_norm_ratio": norm_ratio,
    }
    assert abs(loss_ratio - 1) < 0.01, figures
    assert overflowed or abs(norm_ratio - 1) < 0.05, figures
    return figures


def profile(context: Context, size: str, method: str) -> Figures:
    """Profile two steps after the warm-up, and report each leading operator's share of the device's time."""
    run = _plan(context, size, _WARMUP_STEPS + _PROFILED_STEPS, {"method": method})
    schedule = torch.profiler.schedule(wait=_WARMUP_STEPS - 1, warmup=1, active=_PROFILED_STEPS, repeat=1)
    with inputs.random_weights(context.device, lambda _: None), torch.profiler.profile(schedule=schedule) as profiler:
        engine.train(run, context.device, lambda _: profiler.step(), save=False)
    microseconds = {
        event.key: event.self_cpu_time_total if context.is_rehearsal else event.self_device_time_total
        for event in profiler.key_averages()
        # A GPU's kernels are listed both by themselves and under the operators that launched them.
        if event.device_type == torch.autograd.DeviceType.CPU and not event.key.startswith("ProfilerStep")
    }
    total = sum(microseconds.values())
    leading = sorted(microseconds, key=microseconds.__getitem__, reverse=True)[:_OPERATORS_SHOWN]
    figures: Figures = {"busy_seconds_per_step": round(total / 1e6 / _PROFILED_STEPS, 3)}
    figures["attention"] = backends_in(profiler)
    return figures | {name: round(microseconds[name] / total, 3) for name in leading}
