"""A run from its folder to its `end` event."""

import contextlib
import os
import traceback

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError, redact
from finetune_engine.contract.result_note import ResultNote
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.loading import load_data
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.device import capabilities, peak_memory_bytes
from finetune_engine.hardware.host import ram
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.plan.memory import estimate_memory
from finetune_engine.train.checkpoints import Checkpoints, Position, check_unchanged, learnt_from
from finetune_engine.train.distributed import setup as ranks
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.failures import explain, explain_for_rank
from finetune_engine.train.model import Trainee
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.stepper import Stepper
from finetune_engine.train.telemetry import Reporter
from finetune_engine.train.trainer import Loop
from finetune_engine.util.imports import collect_garbage_as_usual


def train(folder: RunFolder, kind: DeviceKind = "cpu") -> events.End:
    """Train to the end or to a stop request. Whatever happens is recorded in the folder, failures included."""
    rank = int(os.environ["RANK"]) if "LOCAL_RANK" in os.environ else None
    reporter, strategy = Reporter(folder, is_silent=bool(rank)), None
    with contextlib.nullcontext() if rank else folder.lock("engine"):
        try:
            spec = folder.read_spec()
            strategy = ranks.join(spec, folder, kind)
            end = run_to_end(folder, spec, strategy, reporter)
            strategy.close()
        except Exception as error:
            folder.release_reserve()
            with contextlib.suppress(OSError):
                print(redact(traceback.format_exc()), flush=True)
            end = events.End(status="failed", peak_bytes=peak_memory_bytes(strategy.device) if strategy else None)
            if rank is None:
                folder.emit(events.Error.of(explain(error, folder, kind)))
                reporter.emit(end)
            else:  # The supervisor records the end, once every rank is gone.
                folder.emit(events.Error.of(explain_for_rank(error, folder, kind, rank)))
    return end


def run_to_end(folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter) -> events.End:
    loop = build_loop(folder, spec, strategy, reporter)
    collect_garbage_as_usual()
    with reporter.tracking(spec):
        status = loop.run()
    end = events.End(status=status, peak_bytes=max(strategy.gather(peak_memory_bytes(strategy.device))))
    reporter.emit(end)
    return end


def build_loop(folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter) -> Loop:
    renderer, data = load_data(spec, reporter.progress)
    for notice in data.notices:
        reporter.notice(notice)
    summary = data.train.store.summary
    check_unchanged(folder, sources := learnt_from(spec, data))
    trainee = Trainee.load(spec, renderer, summary.end_ids, strategy.load_device, reporter.progress)
    if len(set(strategy.gather(data.fingerprint))) > 1:
        cause = f"{spec.data} does not give the same examples on every machine."
        raise FinetuneError("The machines have different data", cause, "Put the data on the shared storage.")
    module, updater = strategy.prepare(spec, trainee, reporter.notice)
    stepper = Stepper(spec, strategy, module, LossScaler.for_precision(spec.precision))
    if fallback := stepper.choose_path(trainee.loss, data.train):
        reporter.notice(fallback)
    note = ResultNote(
        step=0,
        data_format=summary.format,
        end_ids=summary.end_ids,
        base_fingerprint=sources["the base model"],
        data_fingerprint=data.fingerprint,
    )
    checkpoints = Checkpoints(folder, updater, strategy, note, spec.keep_checkpoints)
    position = Position(scaler=stepper.scaler, learnt_from=sources)
    rehearses = strategy.any(not capabilities(strategy.device).is_cpu or _is_tight(folder, spec))
    return Loop(folder, data, trainee, stepper, updater, checkpoints, reporter, position, rehearses)


def _is_tight(folder: RunFolder, spec: Spec) -> bool:
    """On a CPU a rehearsal takes as long as a step, which is not worth it where most of the RAM is to spare."""
    facts = PlanFacts.read(folder, spec)
    return (
        facts is None or 2 * spec.devices * estimate_memory(spec, facts.model, facts.workload, "cpu").total > ram()[1]
    )
