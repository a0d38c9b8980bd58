"""Kernels that fail after they have won the race, or that take the process with them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from finetune_engine.contract import events
from finetune_engine.model.ops.kernel import Kernel
from finetune_engine.model.race import Race
from finetune_engine.runs.state import RunState
from finetune_engine.runs.supervisor import Supervisor
from finetune_engine.train import kernel_choice
from finetune_engine.train.stepper import Stepper
from support.helpers import launch_of, losses, plan_folder, train_here

SETTINGS = {"method": "full", "max_steps": 5, "save_every_steps": 2, "batch_size": 6, "eval_fraction": 0}


@pytest.fixture(autouse=True)
def _own_race_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FINETUNE_HOME", str(tmp_path / "home"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "fault", "step", "cause"),
    [
        ("single", "exception", 4, "illegal memory access"),
        ("ddp", "segfault", 0, "Segmentation fault"),
    ],
)
def test_a_run_goes_on_without_kernels_after_one_has_failed(model, pairs, strategy, fault, step, cause):
    folder = plan_folder("run", model, pairs, strategy=strategy, **SETTINGS)
    command, environment = launch_of(folder, "support.faulty_kernel_engine")
    environment = os.environ | environment | {"FAULT": fault, "FAULT_STEP": str(step)}
    with folder.lock("supervisor"), folder.log_file.open("ab") as log:
        supervisor = [sys.executable, "-m", "finetune_engine.runs.supervisor", folder.path, *command]
        subprocess.run(supervisor, env=environment, stdout=log, stderr=log, check=True)

    state = RunState.read(folder)
    assert losses(state) == pytest.approx(losses(train_here("sound", model, pairs, **SETTINGS)), abs=1e-5)
    assert state.start.step == (2 if step else 0)
    (notice,) = [notice for notice in state.notices if "kernels=off" in notice]
    assert cause in notice
    assert "fused kernels were in use.\nkernels: 'off'\n" in folder.spec_file.read_text()
    ends = [event for event in events.EventReader(folder.events_file).read() if isinstance(event, events.End)]
    assert [end.status for end in ends] == ["finished"]


def supervise(folder, script, monkeypatch):
    """Supervise a shell script in place of the engine. Return the run's state and the number of launches."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    folder.log_file.touch()
    marks_kernels = f"grep -q '^kernels: auto' {folder.spec_file} && touch {folder.kernels_marker}"
    Supervisor(folder, ["sh", "-c", f"ulimit -c 0; echo >> launches; {marks_kernels}; {script}"]).run()
    return RunState.read(folder), Path("launches").read_text().count("\n")


def test_a_crash_that_comes_back_without_kernels_fails_the_run(model, pairs, monkeypatch):
    state, launches = supervise(plan_folder("run", model, pairs), "kill -SEGV $$", monkeypatch)
    assert (state.status, launches) == ("failed", 2)
    assert "kernels" not in state.failure().next_step


@pytest.mark.parametrize("cause", ["KILL", "TERM", "stop", "recorded", "no kernels"])
def test_kernels_are_not_blamed_for_other_failures(model, pairs, monkeypatch, cause):
    folder = plan_folder("run", model, pairs)
    error = events.Error(title="The disk is full", cause="", next_step="").model_dump_json()
    script = {
        "stop": f"touch {folder.control_dir}/stop; exit 1",
        "recorded": f"echo '{error}' >> {folder.events_file}; exit 1",
        "no kernels": f"rm {folder.kernels_marker}; exit 1",
    }.get(cause, f"kill -{cause} $$")
    state, launches = supervise(folder, script, monkeypatch)
    assert (state.status, launches, folder.read_spec().kernels) == ("failed", 1, "auto")


def test_on_several_machines_the_error_names_the_setting(model, pairs, monkeypatch):
    folder = plan_folder("run", model, pairs, machines=2, main_address="127.0.0.1")
    state, launches = supervise(folder, "kill -SEGV $$", monkeypatch)
    assert launches == 1
    assert "--set kernels=off" in state.failure().next_step


class IdleKernel(Kernel):
    name = "idle kernel"

    def applies_to(self, model, device, dtype):
        return True

    def installed(self, model):
        return model.get_decoder().norm.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("title", "speedup"), [("Training diverged", 2), ("Unexpected error", 2), ("Unexpected error", 0.5)]
)
def test_without_a_supervisor_the_error_names_the_setting_if_a_kernel_won(model, pairs, monkeypatch, title, speedup):
    def fail(stepper, batch, real=Stepper.micro_batch_loss):
        loss, logprobs = real(stepper, batch)
        return loss * (torch.nan if title == "Training diverged" else 1 / 0), logprobs

    monkeypatch.setattr(kernel_choice, "KERNEL_GROUPS", [(IdleKernel(),)])
    monkeypatch.setattr(Race, "_speedup", lambda *_: speedup)
    monkeypatch.setattr(Stepper, "micro_batch_loss", fail)
    state = train_here("run", model, pairs, **SETTINGS)
    assert (state.status, state.failure().title) == ("failed", title)
    assert ("--set kernels=off" in state.failure().next_step) == (speedup > 1)
