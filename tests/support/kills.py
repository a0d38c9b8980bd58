"""`kill -9` to every process of a run, at a chosen kind of moment, until the run gets to its end."""

import contextlib
import random
import time

import psutil

from finetune_engine.runs import control
from finetune_engine.runs.state import RunState
from support import tiny
from support.helpers import CPU_MACHINE, plan_folder, processes_of, wait_until

SETTINGS = {"max_steps": 160, "save_every_steps": 4, "eval_every_steps": 20, "eval_fraction": 0.2, "eval_samples": 0}


def plan(scratch, name, method, strategy):
    if not (scratch / "model").exists():
        tiny.build_model(scratch / "model")
    data = tiny.write_csv(scratch / "data.csv", tiny.PAIRS)
    return plan_folder(
        scratch / name, scratch / "model", data, method=method, strategy=strategy, batch_size=6, **SETTINGS
    )


def kill_at(folder, moment, seed):
    """Start the run and kill it. Returns whether a write was cut short, or None if the run got to its end first."""
    if RunState.read(folder).status == "finished":
        return None
    draw, state = random.Random(seed), RunState.read(folder)
    after = (int(saved[-1].name[5:]) if (saved := folder.checkpoints()) else 0) + draw.randint(1, 12)
    control.start(folder, CPU_MACHINE)
    began, delay, victims = time.monotonic(), draw.uniform(0.2, 6), []
    is_due = {
        "start-up": lambda: time.monotonic() > began + delay,
        "step": lambda: state.step >= after,
        "checkpoint": lambda: state.step >= after and any(folder.checkpoints_dir.glob(".*.partial")),
        "final save": lambda: (folder.path / ".model.partial").exists(),
    }[moment]
    while not ((victims or moment == "start-up") and is_due()):
        state.refresh()
        if state.status != "running":
            assert state.status == "finished", state.failure()
            return None
        if not victims and state.start and state.start.time > time.time() - (time.monotonic() - began):
            victims = processes_of(folder)
        time.sleep(0.001 if victims else 0.05)
    time.sleep(draw.uniform(0, {"step": 0.02, "checkpoint": 0.003}.get(moment, 0)))
    while victims := victims or processes_of(folder):
        for process in reversed(victims):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        victims = []
    wait_until(lambda: not folder.is_live())
    if RunState.read(folder).status == "finished":
        return None
    return any(folder.path.glob(".*.partial")) or any(folder.checkpoints_dir.glob(".*.partial"))


def final_weights(folder):
    """Finish the run if it is not finished."""
    if RunState.read(folder).status != "finished":
        control.start(folder, CPU_MACHINE)
        wait_until(lambda: not folder.is_live(), 300)
    assert RunState.read(folder).status == "finished", RunState.read(folder).failure()
    return [path.read_bytes() for path in sorted(folder.model_dir.glob("*.safetensors"))]
