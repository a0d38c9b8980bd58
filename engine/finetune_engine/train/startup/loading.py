"""Loads a run's data and model, chooses the forward mode, and builds the trainer."""

import math
import os
import shutil
import time

import numpy as np

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.example import Example, TokenIds
from finetune_engine.contract.run_folder import (
    LINEAGE,
    LINEAGE_FILE,
    Ancestor,
    ModelMetadata,
    RunFolder,
    ancestors_of,
    damage_in,
)
from finetune_engine.contract.spec import Spec
from finetune_engine.contract.spec_file import upgrade_spec_file
from finetune_engine.contract.trust import all_code, require_trust
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.hardware.device import allow_tf32
from finetune_engine.model.base import FUSED_LORA
from finetune_engine.model.checkpointing import set_activation_checkpointing
from finetune_engine.model.loading.load import load_model
from finetune_engine.model.structure.facts import auto_class, load_config, own_auto_class
from finetune_engine.model.tuning.probe import PROBE_TOKENS
from finetune_engine.model.weights.files import fetch_config
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.run_data.held_out import save_held_out, save_task_facts
from finetune_engine.run_data.loading import load_data
from finetune_engine.run_data.same_inputs import read_from, rereading_notice
from finetune_engine.run_data.training_record import TrainingRecord
from finetune_engine.train.checkpoints import CheckpointManager
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.kernel_guard import KernelGuard
from finetune_engine.train.objectives.base import objective_class
from finetune_engine.train.startup import dry_run
from finetune_engine.train.startup.cpu_precision import with_confirmed_precision
from finetune_engine.train.startup.kernel_choice import choose_kernels
from finetune_engine.train.startup.time_budget import deadline_of
from finetune_engine.train.state import LossScaler, TrainState, check_unchanged, learnt_from
from finetune_engine.train.telemetry import Reporter
from finetune_engine.train.trainer import Trainer, upcast_overflowing_modules
from finetune_engine.train.utilisation import UtilisationMeter
from finetune_engine.util.disk import atomic_dir, remove_atomically
from finetune_engine.util.progress import Progress


def load_trainer(folder: RunFolder, spec: Spec, strategy: Strategy, reporter: Reporter) -> Trainer:
    """Return the trainer of one rank, with the weights of step 0. All ranks call this together."""
    deadline = deadline_of(folder, spec, time.time()) if spec.time_budget_minutes else math.inf
    inherited = folder.parent_dir / folder.model_dir.name if spec.parent else None
    if strategy.rank == 0:  # The user's choices are remembered on the first machine alone.
        require_trust(all_code(folder, spec))
        if spec.parent:
            inherit(folder, spec.parent, reporter.progress)
    if spec.parent or spec.trust_remote_code:
        strategy.barrier()

    spec = with_confirmed_precision(folder, spec, strategy, reporter.notice)
    renderer, data = load_data(spec, reporter.progress, folder)
    reporter.notices(data.notices)
    state = TrainState(scaler=LossScaler.for_precision(spec.precision), learnt_from=learnt_from(spec, data))
    earlier_reading = check_unchanged(folder, spec, data)
    if earlier_reading:
        reporter.notice(rereading_notice(folder, spec, data))
        strategy.barrier()  # Every rank has read the records that are about to be replaced.
    if strategy.rank == 0:
        upgrade_spec_file(folder.spec_file)
        if earlier_reading:
            remove_atomically(folder.losses_dir)  # They name their examples by position.
        save_held_out(folder, data, renderer)

    summary = data.train.store.summary
    end_ids = list(dict.fromkeys([*(ModelMetadata.read(inherited).end_ids if inherited else []), *summary.end_ids]))
    if earlier_reading:  # They decide which rows of the head the checkpoint's adapter has.
        end_ids = earlier_reading.end_ids
    untrained_eos_ids = renderer.untrained_eos_ids(end_ids)
    allow_tf32(spec.precision == "tf32")
    model = load_model(spec, strategy.placement(spec), reporter.progress, None, untrained_eos_ids, inherited)
    if len(set(strategy.all_gather(data.fingerprint))) > 1:
        cause = f"{', '.join(spec.source_paths)} does not give the same examples on every machine."
        raise FinetuneError("The machines have different data", cause, "Put the data on the shared storage.")
    strategy.distribute(model, spec, reporter.notice)
    set_activation_checkpointing(model, spec)

    probe_tokens = _probe_tokens(data.train)
    opening = data.train.example(0).input_ids[: 2 * PROBE_TOKENS]  # The largest activations are usually there.
    model.fp32_parts.read(folder.fp32_parts_file)
    upcast_overflowing_modules(model, spec, list(map(Example.of_text, (opening, probe_tokens))), strategy, reporter)

    # Switch on the optimisations that prove right on this device, and of the kernels those that are faster too.
    facts = PlanFacts.read(folder, spec)
    guard = KernelGuard(model, strategy, reporter, (facts and facts.step_seconds) or 0)
    probe = strategy.probe(model, spec, probe_tokens, guard)
    reporter.notices(probe.choose_for_training())
    reporter.notices(choose_kernels(probe, guard, folder, data.train, strategy.rank))
    reporter.emit(events.Kernels(names=model.mode.describe()))
    optimizer = strategy.create_optimizer(model, spec, reporter.notice, guard)
    kernels = [FUSED_LORA] * model.mode.fused_lora + [kernel.name for kernel in model.mode.kernels]
    guard.use([*kernels, *optimizer.kernel_names])

    base_config = load_config(spec, fetch_config(spec))
    note = ModelMetadata(
        step=0,
        data_format=summary.format,
        has_chat_template=renderer.has_own_template,
        end_ids=end_ids,
        auto_class=(auto_class if spec.method == "full" else own_auto_class)(base_config).__name__,
        base_fingerprint=str(state.learnt_from["the base model"]),
        data_fingerprint=data.fingerprint,
        read_from=read_from(spec, data),
    )
    return Trainer(
        folder=folder,
        spec=spec,
        data=data,
        renderer=renderer,
        stop_ids=renderer.stop_ids + untrained_eos_ids,
        model=model,
        optimizer=optimizer,
        strategy=strategy,
        reporter=reporter,
        guard=guard,
        state=state,
        checkpoints=CheckpointManager(folder, strategy, optimizer, note, spec.keep_checkpoints, reporter),
        needs_dry_run=strategy.any_rank(dry_run.is_worthwhile(folder, spec, strategy.device)),
        meter=UtilisationMeter.create(folder, spec, strategy),
        deadline=deadline,
        is_read_differently=earlier_reading is not None,
        create_objective=objective_class(spec),
    )


def _probe_tokens(train: Examples) -> TokenIds:
    """Return the ends of the first few examples, which differ more than their beginnings do."""
    return np.concatenate([one.input_ids[-PROBE_TOKENS // 2 :] for one in train.take(range(min(4, len(train))))])


def inherit(folder: RunFolder, parent_path: str, progress: Progress) -> None:
    """Copy the parent's result and records into parent/, once. From then on, the parent may be moved or deleted."""
    if folder.parent_dir.exists():
        if damage := damage_in(copy := folder.parent_dir / folder.model_dir.name):
            next_step = f"Delete {folder.parent_dir} and resume, which copies it from {parent_path} again."
            raise InputError("The copy of the earlier run's model is damaged", f"In {copy}, {damage}.", next_step)
        return
    progress("Copying the earlier run's result", None)
    parent = RunFolder.open(parent_path)
    note = ModelMetadata.read(parent.require_model())
    record = TrainingRecord(parent, note, progress, f"Then `finetune-tui resume {folder.path}`.")
    ancestor = Ancestor(run=str(parent.path), step=note.step, data=list(parent.read_spec().source_paths))
    with atomic_dir(folder.parent_dir) as staged:
        record.trained_rows().write(staged)
        save_task_facts(record.task_facts(), staged)
        (staged / LINEAGE_FILE).write_bytes(LINEAGE.dump_json([*ancestors_of(parent), ancestor], indent=2))
        shutil.copytree(parent.model_dir, staged / parent.model_dir.name, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    """Share the file where the disk allows it. A run replaces its result's files, and never writes into them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
