"""Probes of the planner's memory estimates, also as if the GPU were a smaller one."""

import torch

from probes import engine, inputs
from probes.attention import t4_kernels
from probes.measures import GIB, peak_gib
from probes.probe import Context, Metrics, Settings, SkipError
from probes.targets import Target
from probes.weights import random_weights
from support import large_models

_STEPS = 4
_LARGEST_UNDERESTIMATE = 0.1
_DRY_RUN_TOKENS = 64


def plan_holds(context: Context, size: str, gpu: str | None, settings: Settings) -> Metrics:
    """Check that the plan for `gpu` runs unchanged in that GPU's memory, and that its tensors are near the estimate."""
    model = inputs.weightless_model(context, size)
    steps = 1 if context.is_dry_run else _STEPS
    data = inputs.varied_data(context, steps, lambda generator: generator.randint(300, 2000))
    settings = {"batch_size": inputs.BATCH_SIZE, "max_steps": steps, **settings}
    run = engine.plan(context.folder / "run", model, data, settings, gpu)
    _require_room(context, run, gpu)
    with random_weights(context.device, lambda _: _cap_memory(context, gpu)), t4_kernels(gpu == "T4"):
        engine.train(run, context.device, abandon_after=steps)
    return _compare_with_plan(context, run)


def large_model_fits(context: Context, target: Target) -> Metrics:
    """Check the same of one step of two full micro-batches. Of several GPUs, one rank's share runs alone."""
    shapes = large_models.save_config(large_models.CONFIGS[target.model], context.folder / "shapes")
    settings = engine.memory_settings(shapes, target.hardware, target.tokens)
    gpu = target.hardware.partition("x")[2]
    tokens = _DRY_RUN_TOKENS if context.is_dry_run else target.tokens
    examples = 2 * max(1, settings["micro_batch_tokens"] // target.tokens)
    model = inputs.weightless_model(context, target.model)
    data = inputs.full_length_data(context, examples, tokens)
    settings |= {"max_length": tokens, "batch_size": examples, "max_steps": 1, "replay": 0}
    run = engine.plan(context.folder / "run", model, data, settings, gpu)
    _require_room(context, run, gpu)
    with engine.random_layers(model, context.device, lambda: _cap_memory(context, gpu)), t4_kernels(gpu == "T4"):
        (step,) = engine.train(run, context.device, abandon_after=1)
    assert step.loss is not None, "The loss is not finite."
    return _compare_with_plan(context, run)


def _require_room(context: Context, run: engine.Run, gpu: str | None) -> None:
    if gpu and not context.is_dry_run and torch.cuda.mem_get_info()[1] < run.total_bytes:
        raise SkipError(f"This GPU is smaller than the plan for a {gpu}.")


def _cap_memory(context: Context, gpu: str | None) -> None:
    """From now on, allow only what an idle `gpu` has free, and measure the peak anew."""
    if gpu is None or context.is_dry_run:
        return
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allowed_bytes = engine.free_bytes_of(gpu) - engine.CUDA_CONTEXT_BYTES
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / torch.cuda.mem_get_info()[1]))


def _compare_with_plan(context: Context, run: engine.Run) -> Metrics:
    keys = ("micro_batch_tokens", "activation_checkpointing", "stream_layers")
    metrics: Metrics = {key: run.settings[key] for key in keys}
    metrics["peak_gib"] = peak_gib(context)
    metrics["planned_peak_gib"] = round((run.total_bytes - engine.CUDA_CONTEXT_BYTES) / GIB, 2)
    changed = engine.changed_settings(run)
    assert not changed, f"It ran out of memory, and fell back to {changed}. {metrics}"
    if not context.is_dry_run:
        tensor_bytes = torch.cuda.max_memory_allocated()
        metrics["tensors_gib"] = round(tensor_bytes / GIB, 2)
        metrics["planned_tensors_gib"] = round(run.tensor_bytes / GIB, 2)
        assert run.tensor_bytes > (1 - _LARGEST_UNDERESTIMATE) * tensor_bytes, f"The estimate is too low. {metrics}"
    return metrics
