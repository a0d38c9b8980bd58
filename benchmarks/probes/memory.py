"""A probe of the planner's memory estimates, also as if the GPU were a smaller one."""

import resource

import torch

from probes import engine, inputs
from probes.attention import only_backend
from probes.probe import Context, Figures, Settings, SkipError

_GIB = 2**30
_CAPACITY_GIB = {"T4": 15, "L4": 22}
_STEPS = 4
_LARGEST_UNDERESTIMATE = 0.1


def peak_gib(context: Context) -> float:
    """Return the peak of torch's reserved memory, or in a rehearsal that of the resident memory."""
    if context.is_rehearsal:
        return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / _GIB, 2)
    return round(torch.cuda.max_memory_reserved() / _GIB, 2)


def plan_holds(context: Context, size: str, gpu: str | None, settings: Settings) -> Figures:
    """Check that the plan for `gpu` runs unchanged in that GPU's memory, and that its tensors are near the estimate."""
    model = inputs.weightless_model(context, size)
    steps = 1 if context.is_rehearsal else _STEPS
    data = inputs.varied_data(context, steps, lambda generator: generator.randint(300, 2000))
    settings = {"batch_size": inputs.BATCH_SIZE, "max_steps": steps, **settings}
    run = engine.plan(context.folder / "run", model, data, settings, gpu)

    def cap_memory(_: torch.nn.Module) -> None:
        if gpu is None or context.is_rehearsal:
            return
        allowed_bytes = _CAPACITY_GIB[gpu] * _GIB - engine.CUDA_CONTEXT_BYTES
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed_bytes / torch.cuda.mem_get_info()[1]))

    if gpu and not context.is_rehearsal and torch.cuda.mem_get_info()[1] < run.total_bytes:
        raise SkipError(f"This GPU is smaller than the plan for a {gpu}.")
    with inputs.random_weights(context.device, cap_memory), only_backend("efficient" if gpu == "T4" else "default"):
        engine.train(run, context.device, save=False)
    figures: Figures = {key: run.settings[key] for key in ("micro_batch_tokens", "activation_checkpointing")}
    figures["peak_gib"] = peak_gib(context)
    figures["planned_peak_gib"] = round((run.total_bytes - engine.CUDA_CONTEXT_BYTES) / _GIB, 2)
    changed = engine.changed_settings(run)
    assert not changed, f"It ran out of memory, and fell back to {changed}. {figures}"
    if not context.is_rehearsal:
        tensor_bytes = torch.cuda.max_memory_allocated()
        figures["tensors_gib"] = round(tensor_bytes / _GIB, 2)
        figures["planned_tensors_gib"] = round(run.tensor_bytes / _GIB, 2)
        assert run.tensor_bytes > (1 - _LARGEST_UNDERESTIMATE) * tensor_bytes, f"The estimate is too low. {figures}"
    return figures
