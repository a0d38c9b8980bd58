"""A run from its folder to its `end` event."""

import contextlib
import os
import re
import time
import traceback

import torch
from safetensors import SafetensorError

from finetune_engine import events
from finetune_engine.data.prepare import RunData, prepare_run
from finetune_engine.data.render import Renderer
from finetune_engine.errors import FinetuneError, redact, summarise
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import DeviceKind
from finetune_engine.imports import collect_garbage_as_usual
from finetune_engine.models.facts import context_length, load_config
from finetune_engine.models.files import fetch_tokenizer
from finetune_engine.protocol import Progress
from finetune_engine.spec import Spec
from finetune_engine.train import ranks
from finetune_engine.train.loop import Loop
from finetune_engine.train.meters import peak_bytes
from finetune_engine.train.model import Trainee
from finetune_engine.train.reporter import Reporter
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.stepper import Stepper
from finetune_engine.train.strategies.base import Strategy

_LOST_CONTACT = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
_SECONDS_FOR_THE_REAL_CAUSE = 5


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
            print(redact(traceback.format_exc()), flush=True)
            end = events.End(status="failed", peak_bytes=peak_bytes(strategy.device) if strategy else None)
            if rank is None:
                folder.emit(events.Error.of(_explain(error, folder)))
                reporter.emit(end)
            else:  # The supervisor records the end, once every rank is gone.
                folder.emit(events.Error.of(_explain_for_rank(error, folder, rank)))
    return end


def run_to_end(folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter) -> events.End:
    loop = build_loop(folder, spec, strategy, reporter)
    collect_garbage_as_usual()
    status = loop.run()
    end = events.End(status=status, peak_bytes=max(strategy.gather(peak_bytes(strategy.device))))
    reporter.emit(end)
    return end


def load_data(spec: Spec, progress: Progress) -> tuple[Renderer, RunData]:
    files = fetch_tokenizer(spec, progress)
    renderer = Renderer.load(files.path, spec)
    return renderer, prepare_run(spec, renderer, context_length(load_config(spec, files)), progress)


def build_loop(folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter) -> Loop:
    renderer, data = load_data(spec, reporter.progress)
    for notice in data.notices:
        reporter.notice(notice)
    trainee = Trainee.load(spec, renderer, data.train.store.summary.end_ids, strategy.load_device, reporter.progress)
    if len(set(strategy.gather(data.fingerprint))) > 1:
        cause = f"{spec.data} does not give the same examples on every machine."
        raise FinetuneError("The machines have different data", cause, "Put the data on the shared storage.")
    module, updater = strategy.prepare(spec, trainee, reporter.notice)
    stepper = Stepper(spec, strategy, module, LossScaler.for_precision(spec.precision))
    if fallback := stepper.choose_path(trainee.loss, data.train):
        reporter.notice(fallback)
    return Loop(folder, spec, data, trainee, stepper, updater, reporter)


def _explain(error: Exception, folder: RunFolder) -> FinetuneError:
    resume = f"`finetune-tui resume {folder.path}`"
    if isinstance(error, FinetuneError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or re.search(
        "can't allocate memory|PT_DEVMEM", str(error)
    ):
        next_step = f"{resume} with a lower --set micro_batch_tokens, or with --set activation_checkpointing=true."
        return FinetuneError("Out of memory", summarise(error), next_step)
    if isinstance(error, OSError | SafetensorError):
        return FinetuneError("A file could not be read or written", summarise(error), f"Check the disk, then {resume}.")
    return FinetuneError.unexpected(error, f"{folder.log_file} has the traceback.")


def _explain_for_rank(error: Exception, folder: RunFolder, rank: int) -> FinetuneError:
    if isinstance(error, RuntimeError) and _LOST_CONTACT.search(str(error)):
        # Only an echo of another rank's death. If that was on this machine, torchrun ends this process meanwhile.
        time.sleep(_SECONDS_FOR_THE_REAL_CAUSE)
        next_step = f"Read the other machines' output. Then start them again, and `finetune-tui resume {folder.path}`."
        return FinetuneError("Another rank is gone", f"Rank {rank} lost contact with it.", next_step)
    explained = _explain(error, folder)
    return FinetuneError(explained.title, f"On rank {rank}: {explained.cause}", explained.next_step)
