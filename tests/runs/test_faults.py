"""Runs that meet real failures: signals, full disks and failed allocations."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pexpect
import psutil
import pytest
import torch
import transformers

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs import control
from finetune_engine.runs.launch import plan_launch
from finetune_engine.runs.state import RunState
from finetune_engine.runs.supervisor import Supervisor
from finetune_engine.train.process import train
from support import kills, tiny
from support.helpers import (
    COMMAND,
    CPU_MACHINE,
    cli,
    cli_json,
    launch_of,
    load_result,
    losses,
    plan_folder,
    processes_of,
    train_here,
    wait_until,
)

TOKEN = "hf_" + "secret" * 6


def engine_of(folder):
    return next(p for p in processes_of(folder) if "finetune_engine.train" in p.cmdline()[:3])


def ended(folder):
    wait_until(lambda: not folder.is_live())
    return RunState.read(folder)


def supervised(folder, command, **variables):
    with folder.log_file.open("ab") as log:
        supervisor = [sys.executable, "-m", "finetune_engine.runs.supervisor", folder.path, *command]
        subprocess.run(supervisor, env=os.environ | variables, stdout=log, stderr=log, check=True)
    return RunState.read(folder)


@pytest.mark.parametrize(
    ("method", "strategy"), [("lora", "single"), pytest.param("full", "fsdp", marks=pytest.mark.slow)]
)
def test_a_run_that_is_killed_in_its_writes_ends_with_the_same_weights(tmp_path, method, strategy):
    straight, killed = (kills.plan(tmp_path, name, method, strategy) for name in ("straight", "killed"))
    if strategy == "single":  # One device needs no launch.
        train(straight, "cpu")
    kills.kill_at(killed, "checkpoint", 0)
    assert RunState.read(killed).status == "dead"
    kills.kill_at(killed, "final save", 1)
    assert kills.final_weights(killed) == kills.final_weights(straight)
    assert not list(killed.path.rglob("*.partial"))


def test_a_run_outlives_a_hang_up_saves_on_request_is_missed_when_silent_and_never_shows_the_token(model, pairs):
    folder = plan_folder("run", model, pairs, max_steps=10**6)
    environment = os.environ | {"HF_TOKEN": TOKEN, "FINETUNE_SILENCE_SECONDS": "1", "TERM": "xterm"}
    heed_hang_ups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # Even if the tests run under nohup.
    terminal = pexpect.spawn(COMMAND[0], [*COMMAND[1:], "train", "run"], env=environment, preexec_fn=heed_hang_ups)
    terminal.expect("tokens/s", timeout=120)
    terminal.ptyproc.fileobj.close()  # The kernel hangs up. pexpect's own close would follow that with a Ctrl-C.
    wait_until(lambda: not terminal.isalive())
    state = RunState.read(folder)
    step = state.step
    heard = len(state.notices)
    wait_until(lambda: RunState.read(folder).step > step + 20)

    assert folder.checkpoints() == []
    folder.request("save")
    wait_until(folder.checkpoints)

    engine_of(folder).suspend()
    wait_until(lambda: any("silent" in notice for notice in RunState.read(folder).notices[heard:]))
    assert cli_json("stop", "run", "--force")["status"] == "failed"
    assert RunState.read(folder).failure().title == "The run was ended by force"
    assert processes_of(folder) == []
    assert not any(TOKEN.encode() in path.read_bytes() for path in folder.path.rglob("*") if path.is_file())


def test_a_crash_that_quotes_the_token_hides_it(model, pairs, monkeypatch, capsys):
    def crash(*_):
        raise ValueError(f"Bearer {TOKEN}")

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("finetune_engine.train.trainer.learning_rate", crash)
    state = train_here("run", model, pairs)
    assert "Bearer [hidden]" in state.failure().cause
    assert TOKEN not in capsys.readouterr().out + state.folder.events_file.read_text()


def test_a_failed_write_ends_the_run_with_the_earlier_checkpoint_intact(model, pairs):
    settings = {"method": "full", "schedule": "constant", "warmup_steps": 0, "learning_rate": 1e-3, "batch_size": 8}
    folder = plan_folder("run", model, pairs, max_steps=10**6, save_every_steps=10, **settings)
    control.start(folder, CPU_MACHINE)
    wait_until(folder.checkpoints)
    engine_of(folder).rlimit(psutil.RLIMIT_FSIZE, (300_000, 300_000))
    failure = ended(folder).failure()
    assert failure.title == "The disk is full"
    assert f"{folder.checkpoints()[-1].name} is intact" in failure.cause
    assert not list(folder.path.rglob("*.partial"))

    # The checkpoint holds the very weights of a run that ended at its step.
    checkpoint = folder.require_model(folder.checkpoints()[-1].name)
    step = int(checkpoint.name.removeprefix("step-"))
    reference = train_here("reference", model, pairs, **(settings | {"max_steps": step})).folder
    saved = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    torch.testing.assert_close(saved.state_dict(), load_result(reference).state_dict())


@pytest.mark.parametrize("how", ["SIGTERM", pytest.param("time limit", marks=pytest.mark.slow)])
def test_a_nearing_time_limit_and_sigterm_each_checkpoint_first(model, pairs, monkeypatch, how):
    if how == "time limit":
        monkeypatch.setenv("SLURM_JOB_ID", "1")
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    folder = plan_folder("run", model, pairs, max_steps=10**6)
    if how == "SIGTERM":
        control.start(folder, CPU_MACHINE)
        wait_until(lambda: RunState.read(folder).step)
        supervisor = next(p for p in processes_of(folder) if "finetune_engine.runs.supervisor" in p.cmdline())
        supervisor.send_signal(signal.SIGTERM)
    else:
        supervisor = Supervisor(folder, plan_launch(folder, folder.read_spec(), CPU_MACHINE).command())
        # The supervisor's clock jumps to a minute before the limit once the run has made a step.
        clock = SimpleNamespace(time=lambda: time.time() + (3540 if RunState.read(folder).step else 0))
        monkeypatch.setattr("finetune_engine.runs.supervisor.time", clock)
        monkeypatch.setattr(signal, "signal", lambda *_: None)  # The tests' own handlers stay in place.
        supervisor.run()
    state = ended(folder)
    assert state.status == "stopped"
    assert state.step > 0
    assert [path.name for path in folder.checkpoints()] == [f"step-{state.step:08}"]
    assert any("SLURM's time limit" in notice for notice in state.notices) == (how == "time limit")


def test_a_killed_lone_engine_is_explained_despite_an_earlier_launch_in_the_log(model, pairs):
    folder = plan_folder("run", model, pairs, max_steps=10**6)
    folder.log_file.write_text("Root Cause (first observed failure):\n  rank      : 1\n  exitcode  : 1\n")
    control.start(folder, CPU_MACHINE)
    wait_until(lambda: any("finetune_engine.train" in process.cmdline()[:3] for process in processes_of(folder)))
    engine_of(folder).kill()
    failure = ended(folder).failure()
    assert failure.title == "The engine was killed"
    assert "out of RAM" in failure.cause


def test_an_engine_that_dies_before_its_first_event_is_explained(model, pairs):
    state = supervised(plan_folder("run", model, pairs), [sys.executable, "-c", "import no_such_library"])
    assert "No module named 'no_such_library'" in state.failure().cause


@pytest.mark.parametrize(
    ("strategy", "spare", "survives"),
    [
        ("single", 400, True),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("ddp", 400, True), ("single", 20, False)]),
    ],
)
def test_a_failed_allocation_shrinks_the_micro_batches_and_changes_no_loss(tmp_path, strategy, spare, survives):
    model = tiny.build_model(tmp_path / "model", intermediate_size=8192, num_hidden_layers=6)
    data = tiny.write_csv(tmp_path / "data.csv", [(f"{n}" + "7" * 200, "yes") for n in range(8)])
    settings = {"max_steps": 2, "batch_size": 8, "micro_batch_tokens": 4096, "method": "lora"}
    folder = plan_folder("run", model, data, strategy=strategy, **settings)
    command, environment = launch_of(folder, "support.starved_engine")
    state = supervised(folder, command, SPARE_MIB=str(spare), **environment)
    assert any("goes on with micro_batch_tokens=" in notice for notice in state.notices), state.failure()
    assert folder.read_spec().micro_batch_tokens < 4096
    if survives:
        assert losses(state) == pytest.approx(losses(train_here("roomy", model, data, **settings)), abs=1e-5)
    else:
        assert "activation_checkpointing=true" in state.notices[-1]
        assert state.failure().title == "Out of memory"
        assert "max_length=" in state.failure().next_step


@pytest.mark.slow
def test_a_moved_run_resumes_but_not_on_a_changed_base(tmp_path, model, pairs):
    base = shutil.copytree(model, tmp_path / "base")
    control.start(folder := plan_folder("run", base, pairs, max_steps=300), CPU_MACHINE)
    wait_until(lambda: RunState.read(folder).step)
    cli("stop", "run")
    moved = RunFolder(folder.path.rename(tmp_path / "moved"))
    weights = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    before = moved.events_file.read_bytes()
    assert "the base model" in json.loads(cli("resume", "moved", "--json", status=2).stdout)["error"]["cause"]
    assert moved.events_file.read_bytes() == before
    (base / "model.safetensors").write_bytes(weights)
    assert cli_json("resume", "moved")["status"] == "finished"
