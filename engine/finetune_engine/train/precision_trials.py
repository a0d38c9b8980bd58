"""`doctor precision`: the same few batches in each precision, through the code that trains."""

import math
import time
from typing import NamedTuple

import numpy as np
import torch

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.precision import PrecisionReport, Trial
from finetune_engine.contract.spec import Precision, Spec
from finetune_engine.data.examples import Examples
from finetune_engine.data.loading import load_data
from finetune_engine.hardware.device import capabilities, device_name, release_cached_memory, select_device
from finetune_engine.model.load import DTYPES
from finetune_engine.model.packing import Numbers, step_indices
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.model import Trainee
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.stepper import Stepper
from finetune_engine.util.progress import Progress

_GPU_BATCHES, _CPU_BATCHES = 4, 2
_CPU_BATCH_TOKENS = 100
"""A CPU may run 16-bit arithmetic at a few tokens a second."""
_SAMPLES_A_TENSOR = 2**16


class _Sample(NamedTuple):
    """Evenly spaced elements of every trained tensor, since a copy of all the gradients might not fit."""

    weights: torch.Tensor
    gradients: torch.Tensor
    stands_for: torch.Tensor


def compare_precisions(spec: Spec, progress: Progress) -> PrecisionReport:
    device, (renderer, data) = select_device(), load_data(spec, progress)
    batches = _batches(spec, data.train, device)
    has_tf32 = capabilities(device).has_tf32
    precisions: list[Precision] = ["fp32", "tf32", "bf16", "fp16"] if has_tf32 else ["fp32", "bf16", "fp16"]
    trials, reference = [], None
    for number, precision in enumerate(precisions):

        def report(*_: object, name: str = f"Trying {precision}", done: float = number / len(precisions)) -> None:
            progress(name, done)

        settings = spec.replace({"precision": precision})
        try:
            trainee = Trainee.load(settings, renderer, data.train.store.summary.end_ids, device, report)
            trial, sample = _try(settings, trainee, Strategy(device), data.train, batches, report)
        except torch.OutOfMemoryError:
            trial, sample = Trial(precision=precision, fits=False), None
        trainee = None  # type: ignore[assignment]
        release_cached_memory()
        if sample:
            reference = reference or sample
            trial = trial.model_copy(update=_against(reference, sample, settings))
        trials.append(trial)
    if reference is None:
        raise FinetuneError(
            "No precision could be tried",
            "Each one overflowed, or did not fit one device.",
            "Try with --set method=qlora, or with a smaller model.",
        )
    return PrecisionReport.judge(spec, device_name(device), _tokens(data.train, batches), trials)


def _batches(spec: Spec, examples: Examples, device: torch.device) -> list[Numbers]:
    """The run's first steps; on a CPU, only their shortest examples."""
    is_cpu, lengths, batches = capabilities(device).is_cpu, examples.index["length"], []
    for step in range(1, (_CPU_BATCHES if is_cpu else _GPU_BATCHES) + 1):
        numbers = step_indices(len(examples), spec.batch_size, spec.seed, step)
        numbers = numbers[np.argsort(lengths[numbers])]
        affordable = np.count_nonzero(np.cumsum(lengths[numbers]) <= _CPU_BATCH_TOKENS) if is_cpu else len(numbers)
        batches.append(numbers[: max(1, affordable)])
    return batches


def _tokens(examples: Examples, batches: list[Numbers]) -> int:
    return int(examples.index["length"][np.concatenate(batches)].sum())


def _try(
    spec: Spec, trainee: Trainee, strategy: Strategy, examples: Examples, batches: list[Numbers], progress: Progress
) -> tuple[Trial, _Sample | None]:
    stepper = Stepper(spec, strategy, trainee.loss, LossScaler.for_precision(spec.precision))
    stepper.choose_path(trainee.loss, examples)
    passes = 1 if capabilities(strategy.device).is_cpu else 2  # A GPU's first pass is spent choosing kernels.
    while True:
        for _ in range(passes):
            trainee.loss.zero_grad()
            began, loss = time.perf_counter(), 0.0
            for batch in batches:
                progress("", None)
                loss += stepper.accumulate(examples, batch).item() / len(batches)
            seconds = time.perf_counter() - began
        parameters = list(trainee.trainable().values())
        if math.isfinite(loss) and all(p.grad is None or p.grad.isfinite().all() for p in parameters):
            trial = Trial(precision=spec.precision, loss=loss, tokens_per_second=_tokens(examples, batches) / seconds)
            return trial, _sample(parameters, stepper.scaler.scale)
        if not (math.isfinite(loss) and stepper.scaler.back_off()):
            return Trial(precision=spec.precision, overflows=True), None


def _sample(parameters: list[torch.nn.Parameter], scale: float) -> _Sample:
    parts = []
    for parameter in parameters:
        stride = parameter.numel() // _SAMPLES_A_TENSOR | 1  # Odd, so that it does not keep to one column.
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        weights, gradients = (t.detach().flatten()[::stride].float().cpu().clone() for t in (parameter, gradient))
        parts.append((weights, gradients / scale, torch.full_like(weights, stride)))
    return _Sample(*map(torch.cat, zip(*parts, strict=True)))


def _against(reference: _Sample, sample: _Sample, spec: Spec) -> dict[str, float]:
    def norm(values: torch.Tensor) -> float:
        return math.sqrt((values.double().square() * reference.stands_for).sum())

    stored = reference.weights.to(DTYPES[spec.precision])
    # AdamW's largest usual step is the learning rate itself.
    stepped = (stored.float() - spec.learning_rate * reference.gradients.sign().where(reference.gradients != 0, 1)).to(
        stored
    )
    return {
        "gradient_error": norm(sample.gradients - reference.gradients) / (norm(reference.gradients) or 1),
        "lost_updates": float(reference.stands_for[stepped == stored].sum() / reference.stands_for.sum()),
    }
