"""Trains several run folders in one `accelerate launch`, since a launch takes longer than a tiny run.

In each folder, every rank leaves the bytes that it held. A folder named `*-load` is only loaded, and one named
`*-stopped` is stopped after step 3; `*-halves` is then resumed. In `*-gradients`, ranks leave one step's.
"""

import json
import os
import re
import sys
import threading
import time
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from finetune_engine.contract import events
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import LOGITS_AT_ONCE
from finetune_engine.train.distributed import setup as ranks
from finetune_engine.train.process import build_loop, run_to_end
from finetune_engine.train.telemetry import Reporter
from support import gradients


class StopsAtStep3(Reporter):
    def emit(self, event):
        super().emit(event)
        if isinstance(event, events.Step) and event.step == 3 and not self._is_silent:
            self._folder.request_stop()


def held(tensors):
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return sum(tensor.nbytes for tensor in local if isinstance(tensor, torch.Tensor))


def own_memory():
    """Without the pages of mapped files, which ranks share."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def watch_memory(readings):
    while True:
        readings.append(own_memory())
        time.sleep(0.002)


if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
    import deepspeed

    # It asks for fp16 in hardware. torch's emulation stands in, so that a T4's path runs here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

LOGITS_AT_ONCE["cpu"] = 3000  # So that the head runs in chunks.

for path in sys.argv[1:]:
    folder, readings = RunFolder.open(path), [own_memory()]
    spec = folder.read_spec()
    strategy = ranks.join(spec, folder, "cpu")
    if path.endswith(("-halves", "-stopped")):
        run_to_end(folder, spec, strategy, StopsAtStep3(folder, is_silent=strategy.rank > 0))
        folder.clear_requests()
        strategy.gather("cleared")
        if path.endswith("-stopped"):
            continue
        strategy = ranks.join(spec, folder, "cpu")
    if path.endswith("-load"):
        threading.Thread(target=watch_memory, args=(readings,), daemon=True).start()
    loop = build_loop(folder, spec, strategy, Reporter(folder, is_silent=strategy.rank > 0))
    if path.endswith("-gradients"):
        torch.save((loop.trainee.loss.path, gradients.of_engine(loop)), Path(path, f"rank-{strategy.rank}.pt"))
    elif not path.endswith("-load"):
        loop.rehearses = True
        loop.reporter.emit(events.End(status=loop.run()))
    figures = {
        "weights": held(loop.trainee.loss.parameters()),
        "optimizer": held(value for state in loop.updater.optimizer.state.values() for value in state.values()),
        "peak_while_loading": max(readings) - readings[0],
        "buffers": sorted({str(buffer.dtype) for buffer in loop.trainee.loss.buffers()}),
    }
    Path(path, f"rank-{strategy.rank}.json").write_text(json.dumps(figures))
strategy.close()
os._exit(0)  # As the engine does.
