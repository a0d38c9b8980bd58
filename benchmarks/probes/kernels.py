"""Probes of the tuned path: each kernel alone against the plain path, and how often a step waits for the GPU."""

import warnings
from itertools import pairwise
from unittest import mock

import torch

from probes import engine
from probes.attention import t4_kernels
from probes.probe import Case, Context, Metrics, SkipError
from probes.speed import plan_long_run
from probes.weights import random_weights

_LAYERS = 2
_WARMUP_STEPS = 2
_COUNTED_STEPS = 3
_SYNC_WARNING = "called a synchronizing CUDA operation"


def each_matches_plain_path(context: Context, case: Case) -> Metrics:
    """Put each kernel that applies through the start-up check by itself. None may be wrong, or raise."""
    run = plan_long_run(context, case, steps=1, layers=_LAYERS)
    with random_weights(context.device), t4_kernels(case.has_t4_kernels):
        rejections = engine.check_each_kernel(run, context.device)
    notices = [notice for notice in rejections.values() if notice]
    assert not notices, " ".join(notices)
    if not rejections:
        raise SkipError("The model was loaded and probed, but no kernel applies to this device and precision.")
    return {"checked": list(rejections)}


def step_waits_once(context: Context, case: Case) -> Metrics:
    """Check that from the end of one step to the end of the next, the host waits for the GPU exactly once."""
    waits_by_step = find_waits(context, case)
    if context.is_dry_run:
        raise SkipError(f"{len(waits_by_step)} steps ran, but a CPU has no device to wait for.")
    counts = [len(waits) for waits in waits_by_step]
    places = sorted({place for waits in waits_by_step for place in waits})
    assert counts == [1] * _COUNTED_STEPS, f"The steps waited {counts} times, at {', '.join(places)}."
    return {"waits_at": places}


def find_waits(context: Context, case: Case) -> list[list[str]]:
    """Train, and return for each step after the warm-up the file and line of every host synchronisation."""
    last_step = _WARMUP_STEPS + _COUNTED_STEPS
    run = plan_long_run(context, case, last_step, _LAYERS)
    warnings_by_end_of_step: list[int] = []
    synchronize = torch.cuda.synchronize

    def warn_and_synchronize(device: torch.device | None = None) -> None:
        warnings.warn(_SYNC_WARNING, stacklevel=2)  # torch's debug mode does not cover this call.
        synchronize(device)

    def on_step(step: int) -> None:
        if step == _WARMUP_STEPS:
            warnings.simplefilter("always")
            if not context.is_dry_run:
                torch.cuda.set_sync_debug_mode("warn")
        if step >= _WARMUP_STEPS:
            warnings_by_end_of_step.append(len(caught))

    with (
        random_weights(context.device),
        t4_kernels(case.has_t4_kernels),
        mock.patch.object(torch.cuda, "synchronize", warn_and_synchronize),
        warnings.catch_warnings(record=True) as caught,
    ):
        engine.train(run, context.device, on_step, abandon_after=last_step)
    return [
        [f"{each.filename}:{each.lineno}" for each in caught[start:end] if _SYNC_WARNING in str(each.message)]
        for start, end in pairwise(warnings_by_end_of_step)
    ]
