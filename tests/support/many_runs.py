"""Trains several run folders in one `accelerate launch`, since a launch takes longer than a tiny run.

In each folder, every rank leaves the bytes that it held. A folder named `*-load` is only loaded, and one named
`*-stopped` is stopped after step 3; `*-halves` is then resumed. In `*-gradients`, ranks leave one step's.
A folder named `FUNCTION.*case` is handed to that function of `communication_cases`, and ranks leave what it returns.
"""

import ctypes
import gc
import json
import os
import sys
import threading
from functools import partial
from pathlib import Path

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from finetune_engine.contract import events
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware.backends.cpu import CPU_CAPABILITIES
from finetune_engine.train.distributed.setup import create_strategy
from finetune_engine.train.process import run_and_record
from finetune_engine.train.startup.loading import load_trainer
from finetune_engine.train.startup.preparation import run_training
from finetune_engine.train.telemetry import Reporter
from support import communication_cases, gradients


class StopsAtStep3(Reporter):
    def emit(self, event):
        super().emit(event)
        if isinstance(event, events.Step) and event.step == 3 and not self.is_silent:
            self.folder.request_stop()


def held(tensors):
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return sum(tensor.nbytes for tensor in local if isinstance(tensor, torch.Tensor))


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def allocated_bytes():
    """It leaves out mapped files, which ranks share, and the freed pages that earlier runs have left resident."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


def watch_memory_while_loading(strategy, readings):
    """Loading ends once the model is distributed. What follows, such as the probe, holds gradients too."""
    is_loaded, distribute = threading.Event(), strategy.distribute
    gc.collect()
    readings[:] = [allocated_bytes()]

    def watch():
        while not is_loaded.wait(0.002):
            readings.append(allocated_bytes())

    def distribute_and_stop(*arguments):
        distribute(*arguments)
        readings.append(allocated_bytes())
        is_loaded.set()

    strategy.distribute = distribute_and_stop
    threading.Thread(target=watch, daemon=True).start()


if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
    import deepspeed

    # It asks for fp16 in hardware. torch's emulation stands in, so that a T4's path runs here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

vars(CPU_CAPABILITIES)["logits_per_chunk"] = 3000  # So that the head runs in chunks.

for path in sys.argv[1:]:
    folder, readings = RunFolder.open(path), [0]
    spec = folder.read_spec()
    strategy = create_strategy(spec, folder, "cpu")
    if path.endswith(".case"):
        case = getattr(communication_cases, folder.path.name.split(".")[0])
        seen = case(partial(load_trainer, folder, spec, strategy, Reporter(folder, is_silent=strategy.rank > 0)))
        torch.save(seen, Path(path, f"rank-{strategy.rank}.pt"))
        continue
    if path.endswith(("-halves", "-stopped")):
        run_and_record(load_trainer(folder, spec, strategy, StopsAtStep3(folder, is_silent=strategy.rank > 0)))
        folder.clear_requests()
        strategy.barrier()
        if path.endswith("-stopped"):
            continue
        spec = folder.read_spec()  # A search has recorded its choice there.
        strategy = create_strategy(spec, folder, "cpu")
    if path.endswith("-load"):
        watch_memory_while_loading(strategy, readings)
    trainer = load_trainer(folder, spec, strategy, Reporter(folder, is_silent=strategy.rank > 0))
    if path.endswith("-gradients"):
        torch.save((trainer.model.mode.path, gradients.of_engine(trainer)), Path(path, f"rank-{strategy.rank}.pt"))
    elif not path.endswith("-load"):
        trainer.needs_dry_run = True
        trainer.reporter.emit(events.End(status=run_training(trainer)))
    figures = {
        "weights": held(trainer.model.parameters()),
        "optimizer": held(value for state in trainer.optimizer.optimizer.state.values() for value in state.values()),
        "peak_while_loading": max(readings) - readings[0],
        "fsdp_units": sum(isinstance(module, FSDPModule) for module in trainer.model.modules()),
        "buffers": sorted({str(buffer.dtype) for buffer in trainer.model.buffers()}),
    }
    Path(path, f"rank-{strategy.rank}.json").write_text(json.dumps(figures))
strategy.close()
os._exit(0)  # As the engine does.
