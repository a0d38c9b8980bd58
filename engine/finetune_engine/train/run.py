"""A run from its folder to its `end` event."""

import traceback

import torch
from safetensors import SafetensorError

from finetune_engine import events
from finetune_engine.data.prepare import RunData, prepare_run
from finetune_engine.data.render import Renderer
from finetune_engine.errors import FinetuneError, redact, summarise
from finetune_engine.folder import RunFolder
from finetune_engine.models.facts import context_length, load_config
from finetune_engine.models.files import fetch_tokenizer
from finetune_engine.protocol import Progress
from finetune_engine.spec import Spec
from finetune_engine.train.loop import Loop
from finetune_engine.train.model import Trainee
from finetune_engine.train.optimizer import make_updater
from finetune_engine.train.reporter import Reporter
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.stepper import Stepper
from finetune_engine.train.strategies import Strategy, start_strategy


def train(folder: RunFolder) -> events.End:
    """Train to the end or to a stop request. Whatever happens is recorded in the folder, failures included."""
    reporter = Reporter(folder)
    strategy = None
    with folder.lock("engine"):
        try:
            spec = folder.read_spec()
            strategy = start_strategy(spec, folder)
            end = events.End(status=build_loop(folder, spec, strategy, reporter).run())
        except Exception as error:
            print(redact(traceback.format_exc()), flush=True)
            reporter.emit(events.Error.of(_explain(error, folder)))
            end = events.End(status="failed")
        end = end.model_copy(update={"peak_bytes": strategy.peak_bytes() if strategy else None})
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
    trainee = Trainee.load(spec, renderer, data.train.store.summary.end_ids, strategy.device, reporter.progress)
    module = strategy.wrap(trainee.loss)
    updater = make_updater(spec, list(trainee.trainable().values()), trainee.embedding_ids(), reporter.notice)
    stepper = Stepper(spec, strategy, module, LossScaler.for_precision(spec.precision))
    return Loop(folder, spec, data, trainee, stepper, updater, reporter)


def _explain(error: Exception, folder: RunFolder) -> FinetuneError:
    resume = f"`finetune-tui resume {folder.path}`"
    if isinstance(error, FinetuneError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        next_step = f"In run.yaml, lower micro_batch_tokens or set activation_checkpointing: true. Then {resume}."
        return FinetuneError("Out of memory", summarise(error), next_step)
    if isinstance(error, OSError | SafetensorError):
        return FinetuneError("A file could not be read or written", summarise(error), f"Check the disk, then {resume}.")
    return FinetuneError.unexpected(error, f"{folder.log_file} has the traceback.")
