"""An engine that counts its live tensors. Each rank leaves their peak, up to the final save, in the run folder."""

import os
import sys
from pathlib import Path

from finetune_engine.contract import events
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware.device import peak_memory_bytes
from finetune_engine.train.distributed.setup import create_strategy
from finetune_engine.train.startup.loading import load_trainer
from finetune_engine.train.startup.preparation import run_training
from finetune_engine.train.telemetry import Reporter
from finetune_engine.util.processes import hide_bitsandbytes
from support.live_memory import LiveTensors


class Measuring(Reporter):
    def emit(self, event):
        super().emit(event)
        if isinstance(event, events.Step):
            Path(sys.argv[1], f"live-{strategy.rank}").write_text(str(live.peak))


folder = RunFolder.open(sys.argv[1])
if not (spec := folder.read_spec()).needs_bitsandbytes:
    hide_bitsandbytes()
strategy = create_strategy(spec, folder, "cpu")
trainer = load_trainer(folder, spec, strategy, reporter := Measuring(folder, is_silent=strategy.rank > 0))
with LiveTensors(trainer.model.parameters()) as live:
    status = run_training(trainer)
reporter.emit(events.End(status=status, peak_bytes=max(strategy.all_gather(peak_memory_bytes(strategy.device)))))
strategy.close()
os._exit(0)  # As the engine does.
