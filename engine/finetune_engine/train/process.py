"""One process of a run, from taking its place in the launch to recording how the run ended."""

import contextlib
import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Literal

from finetune_engine.contract import events
from finetune_engine.contract.errors import redact
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.device import peak_memory_bytes
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.distributed.setup import create_strategy
from finetune_engine.train.encoders.search import CandidateSearch
from finetune_engine.train.failures import explain, explain_for_rank, may_be_a_kernels_fault
from finetune_engine.train.startup.loading import load_trainer
from finetune_engine.train.startup.preparation import run_training
from finetune_engine.train.telemetry import Reporter
from finetune_engine.train.trainer import Trainer
from finetune_engine.util.processes import collect_garbage_as_usual


def train(folder: RunFolder, kind: DeviceKind = "cpu") -> events.End:
    """Train to the end or to a stop request. Whatever happens is recorded in the folder, failures included."""
    rank = int(os.environ["RANK"]) if "LOCAL_RANK" in os.environ else None
    is_main = rank in (None, 0)
    reporter = Reporter(folder, is_silent=not is_main)
    strategy = None
    with folder.lock("engine") if is_main else contextlib.nullcontext():
        try:
            if is_main:
                folder.kernels_marker.unlink(missing_ok=True)
            spec = folder.read_spec()
            strategy = create_strategy(spec, folder, kind)
            if spec.is_encoder:
                end = _recorded(CandidateSearch(folder, spec, strategy, reporter).run, spec, strategy, reporter)
            else:
                end = run_and_record(load_trainer(folder, spec, strategy, reporter))
            strategy.close()
        except Exception as error:
            folder.release_disk_space()
            with contextlib.suppress(OSError):
                print(redact(traceback.format_exc()), flush=True)
            end = events.End(status="failed", peak_bytes=peak_memory_bytes(strategy.device) if strategy else None)
            explained = explain(error, folder, kind) if rank is None else explain_for_rank(error, folder, kind, rank)
            if not (may_be_a_kernel := may_be_a_kernels_fault(explained, folder)):
                folder.kernels_marker.unlink(missing_ok=True)
            folder.emit(events.Error.of(explained))
            # Otherwise the supervisor records the end, once every rank is gone and it has nothing left to try.
            if rank is None and not (may_be_a_kernel and folder.is_locked_by("supervisor")):
                reporter.emit(end)
    return end


def run_and_record(trainer: Trainer) -> events.End:
    """Run a trainer with its trackers open, and record its end."""
    return _recorded(partial(run_training, trainer), trainer.spec, trainer.strategy, trainer.reporter)


def _recorded(
    work: Callable[[], Literal["finished", "stopped"]], spec: Spec, strategy: Strategy, reporter: Reporter
) -> events.End:
    collect_garbage_as_usual()
    with reporter.tracking(spec):
        status = work()
    end = events.End(status=status, peak_bytes=max(strategy.all_gather(peak_memory_bytes(strategy.device))))
    reporter.emit(end)
    return end
