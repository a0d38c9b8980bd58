"""A probe of the planner's memory estimates, also as if the GPU were a smaller one."""

import torch

from probes import engine, inputs
from probes.attention import t4_kernels
from probes.measures import GIB, peak_gib
from probes.probe import Context, Metrics, Settings, SkipError
from probes.weights import random_weights

_CAPACITY_GIB = {"T4": 15, "L4": 22}
_STEPS = 4
_LARGEST_UNDERESTIMATE = 0.1


def plan_holds(context: Context, size: str, gpu: str | None, settings: Settings) -> Metrics:
    """Check that the plan for `gpu` runs unchanged in that GPU's memory, and that its tensors are near the estimate."""
    model = inputs.weightless_model(context, size)
    steps = 1 if context.is_dry_run else _STEPS
    data = inputs.varied_data(context, steps, lambda generator: generator.randint(300, 2000))
    settings = {"batch_size": inputs.BATCH_SIZE, "max_steps": steps, **settings}
    run = engine.plan(context.folder / "run", model, data, settings, gpu)

    def cap_memory(_: torch.nn.Module) -> None:
        if gpu is None or context.is_dry_run:
            return
        allowed_bytes = _CAPACITY_GIB[gpu] * GIB - engine.CUDA_CONTEXT_BYTES
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / torch.cuda.mem_get_info()[1]))

    if gpu and not context.is_dry_run and torch.cuda.mem_get_info()[1] < run.total_bytes:
        raise SkipError(f"This GPU is smaller than the plan for a {gpu}.")
    with random_weights(context.device, cap_memory), t4_kernels(gpu == "T4"):
        engine.train(run, context.device, abandon_after=steps)
    metrics: Metrics = {key: run.settings[key] for key in ("micro_batch_tokens", "activation_checkpointing")}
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
