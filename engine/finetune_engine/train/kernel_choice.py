"""Choosing a run's kernels: what the race is run on, and where its outcome is kept.

Timings are cached for the machine, so that a second run skips them. The winners are recorded in the run folder, so that
a resumed run uses the same kernels, and rounds as it would have without the stop.
"""

import contextlib
import importlib.metadata
import json
from pathlib import Path
from typing import Self

import xxhash
from pydantic import BaseModel

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.examples import Examples
from finetune_engine.hardware.device import device_name, synchronize
from finetune_engine.model.batch import TokenizedExample
from finetune_engine.model.kernels import KERNEL_GROUPS
from finetune_engine.model.probe import Probe
from finetune_engine.model.race import Race
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.schedule import step_indices
from finetune_engine.util.disk import replace_text
from finetune_engine.util.locations import cache_dir

_LIBRARIES = ("finetune-tui", "torch", "transformers", "peft", "bitsandbytes", "triton", "liger-kernel")
_SECONDS_OF_A_TIMED_PASS = 1.0
_MIN_TIMED_TOKENS = 512


class KernelRecord(BaseModel):
    """The outcome of a race."""

    setup: str
    """A hash of the device, the libraries' versions, the model's shape and the settings that the kernels see."""
    kernels: list[str]
    speedups: dict[str, float]

    @classmethod
    def read(cls, path: Path, setup: str) -> Self | None:
        """Return the record in a file, unless it is missing, damaged or from another set-up."""
        try:
            record = cls.model_validate_json(path.read_bytes())
        except (OSError, ValueError):
            return None
        return record if record.setup == setup else None


def choose_kernels(probe: Probe, folder: RunFolder, examples: Examples, strategy: Strategy) -> list[str]:
    """Add kernels to the mode that the probe has chosen, and return a notice for each one that is left out."""
    model = probe.model
    spec = probe.spec
    if spec.kernels == "off" or model.mode.path == "plain":
        return []
    facts = PlanFacts.read(folder, spec)
    step_seconds = facts.step_seconds if facts else None
    timed_examples = _timed_examples(examples, spec, step_seconds)
    setup = _describe_setup(probe)
    cache_file = cache_dir() / "races" / f"{setup}.json"
    if strategy.rank == 0:  # A kernel can take the process with it, so the supervisor is told beforehand.
        folder.kernels_marker.touch()
    # Rank 0's copies hold for all ranks, since each machine has a cache of its own.
    recorded, cached = strategy.all_gather([KernelRecord.read(f, setup) for f in (folder.kernels_file, cache_file)])[0]
    earlier = recorded or cached
    race = Race(probe, timed_examples, dict(earlier.speedups) if earlier else {})
    with model.deterministic_training():
        if recorded:
            race.confirm([kernel for group in KERNEL_GROUPS for kernel in group if kernel.name in recorded.kernels])
        else:
            race.run(KERNEL_GROUPS, (step_seconds or 0) * spec.total_steps(len(examples)))
    synchronize(model.device)  # This raises if a rejected kernel has left the CUDA context unusable.
    strategy.barrier()
    if strategy.rank == 0 and not model.mode.kernels:
        folder.kernels_marker.unlink(missing_ok=True)
    if strategy.rank == 0 and race.speedups:
        record = KernelRecord(setup=setup, kernels=[k.name for k in model.mode.kernels], speedups=race.speedups)
        replace_text(folder.kernels_file, record.model_dump_json(indent=2))
        with contextlib.suppress(OSError):  # Without a cache, the next run only races again.
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            replace_text(cache_file, record.model_dump_json(indent=2))
    return race.notices


def _timed_examples(examples: Examples, spec: Spec, step_seconds: float | None) -> list[TokenizedExample]:
    """Return the first step's examples, up to one rank's micro-batch, and fewer where that would take long."""
    step = examples.tokenized(step_indices(len(examples), spec.batch_size, spec.seed, 1))
    tokens_of_a_rank = sum(len(ids) for ids, _ in step) / spec.world_size
    share = min(1, _SECONDS_OF_A_TIMED_PASS / step_seconds) if step_seconds else 1
    budget = min(spec.micro_batch_tokens, max(_MIN_TIMED_TOKENS, int(tokens_of_a_rank * share)))
    chosen = []
    for ids, labels in step:
        if len(ids) <= budget:
            chosen.append((ids, labels))
            budget -= len(ids)
    if chosen:
        return chosen
    ids, labels = step[0]
    return [(ids[-max(2, budget) :], labels[-max(2, budget) :])]  # The trained tokens are at the end.


def _describe_setup(probe: Probe) -> str:
    """Return a hash of all that decides which kernels are fastest."""
    model = probe.model
    spec = probe.spec
    settings = {"method", "lora", "quant", "precision", "strategy", "devices", "activation_checkpointing"}
    settings |= {"offload_activations", "stream_layers"}
    setup = {
        "device": device_name(model.device),
        "versions": [_version(name) for name in _LIBRARIES],
        "model": [model.text_config.model_type, [list(parameter.shape) for parameter in model.parameters()]],
        "settings": spec.model_dump(mode="json", include=settings),
        "mode": repr(model.mode),
        "micro_batch_size": spec.micro_batch_tokens.bit_length(),
    }
    return xxhash.xxh3_64_hexdigest(json.dumps(setup).encode())


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
