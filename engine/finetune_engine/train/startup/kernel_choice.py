"""Choosing a run's kernels: what the race is run on, and where its outcome is kept.

Clear timings are cached for the machine, so that a second run skips them. The winners are recorded in the run folder,
so that a resumed run uses the same kernels, and rounds as it would have without the stop.
"""

import contextlib
import math
import time
from dataclasses import replace
from pathlib import Path

from finetune_engine.contract.example import Example
from finetune_engine.contract.kernel_faults import KernelFault
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import MIN_TIMED_TOKENS, TIMED_PASS_SECONDS
from finetune_engine.contract.spec import Spec
from finetune_engine.data.shuffle import step_indices
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.model.base import FUSED_LORA, ForwardMode
from finetune_engine.model.tuning.probe import Probe
from finetune_engine.model.tuning.race import Race, all_kernels
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.train.kernel_guard import KernelGuard, hash_of
from finetune_engine.train.startup.dry_run import trial_steps
from finetune_engine.train.trainer import Trainer
from finetune_engine.util.disk import JsonRecord
from finetune_engine.util.locations import cache_dir

_CACHE_LIFE_SECONDS = 14 * 24 * 3600
"""A machine's load and its driver change, and a kernel that has lost would never be timed again."""


class KernelRecord(JsonRecord):
    """The outcome of a race."""

    setup: str
    """A hash of the device, the libraries' versions, the model's shape and the settings that the kernels see."""
    kernels: list[str]
    speedups: dict[str, float]


def _record_in(path: Path, setup: str, max_age_seconds: float = math.inf) -> KernelRecord | None:
    """Return the record in a file, unless it is missing, damaged, too old or from another set-up."""
    with contextlib.suppress(OSError):
        record = KernelRecord.read(path)
        if record and record.setup == setup and time.time() - path.stat().st_mtime <= max_age_seconds:
            return record
    return None


def choose_kernels(probe: Probe, guard: KernelGuard, folder: RunFolder, examples: Examples, rank: int) -> list[str]:
    """Add kernels to the mode that the probe has chosen, and return a notice for each one that is left out."""
    model = probe.model
    spec = probe.spec
    if spec.kernels == "off" or model.mode.path == "plain":
        return []
    facts = PlanFacts.read(folder, spec)
    step_seconds = facts.step_seconds if facts else None
    setup = _describe_setup(probe, guard)
    cache_file = cache_dir() / "races" / f"{setup}.json"
    own = [_record_in(folder.kernels_file, setup), _record_in(cache_file, setup, _CACHE_LIFE_SECONDS)]
    recorded, cached = probe.all_gather(own)[0]  # Rank 0's copies hold for all, since each machine has its own cache.
    known = cached.speedups if cached else {}

    race = Race(probe, _timed_examples(examples, spec, step_seconds), known | (recorded.speedups if recorded else {}))
    with model.deterministic_training():
        if recorded and guard.culprits.isdisjoint(recorded.kernels):  # Otherwise what a culprit replaced may win now.
            race.confirm([kernel for kernel in all_kernels() if kernel.name in recorded.kernels])
            return race.notices
        race.run((step_seconds or 0) * spec.total_steps(len(examples)))

    record = KernelRecord(setup=setup, kernels=[one.name for one in model.mode.kernels], speedups=race.speedups)
    if rank == 0 and race.speedups and not guard.failed_work:
        record.write(folder.kernels_file)
    clear = {trial: speedup for trial, speedup in race.speedups.items() if trial not in race.close_trials}
    if rank == 0 and clear != known and not recorded:
        with contextlib.suppress(OSError):  # Without a cache, the next run only races again.
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            record.model_copy(update={"speedups": clear}).write(cache_file)
    return race.notices


def try_suspects(trainer: Trainer, fault: KernelFault) -> None:
    """Run the micro-batches on which the last launch failed, first without its fast paths and then adding each.

    The culprit then ends this launch as well, but with only its own name in the guard's note.
    """
    if fault.step:
        batches = trainer.micro_batches(trainer.objective.examples_for(min(fault.step, trainer.total_steps)))
    else:
        batches = [batch for step in trial_steps(trainer) for batch in step]
    model = trainer.model
    mode = plain_mode = model.mode
    trials: list[tuple[list[str], ForwardMode]] = [([], mode)]
    if FUSED_LORA in fault.names:
        trials.append(([FUSED_LORA], mode := replace(mode, fused_lora=True)))
    for kernel in all_kernels():
        if kernel.name in fault.names:
            trials.append(([kernel.name], mode := mode.with_kernels([kernel])))
    try:
        for names, mode in trials:
            with trainer.guard.trying(names):
                model.set_forward_mode(mode)
                trainer.dry_run(batches)
    finally:
        model.set_forward_mode(plain_mode)


def _timed_examples(examples: Examples, spec: Spec, step_seconds: float | None) -> list[Example]:
    """Return the first step's examples, up to one rank's micro-batch, and fewer where that would take long."""
    step = examples.take(step_indices(len(examples), spec.batch_size, spec.seed, 1))
    tokens_of_a_rank = sum(map(len, step)) / spec.data_ranks
    # Weights that are gathered or streamed take as long for a few tokens, and would hide what a kernel saves.
    moves_weights = spec.strategy == "fsdp" or spec.stream_layers
    share = min(1, TIMED_PASS_SECONDS / step_seconds) if step_seconds and not moves_weights else 1
    budget = min(spec.micro_batch_tokens, max(MIN_TIMED_TOKENS, int(tokens_of_a_rank * share)))
    chosen = []
    for example in step:
        if len(example) <= budget:
            chosen.append(example)
            budget -= len(example)
    return chosen or [step[0].select(slice(-max(2, budget), None))]  # The trained tokens are at the end.


def _describe_setup(probe: Probe, guard: KernelGuard) -> str:
    """Return a hash of all that decides which kernels are fastest."""
    spec = probe.spec
    keys = {"method", "lora", "quant", "precision", "strategy", "devices", "activation_checkpointing"}
    settings = spec.model_dump(mode="json", include=keys | {"offload_activations", "stream_layers"})
    return hash_of([guard.setup, settings, probe.model.mode.path, spec.micro_batch_tokens.bit_length()])
