"""With nobody to answer, a notebook takes the recommended choices, or fails early where only the user could decide."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from jupyter_client.manager import start_new_kernel

import finetune_tui
from finetune_engine.contract import events
from finetune_engine.contract.presets import catalogue, encoders
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware import Platform
from finetune_engine.runs import history
from finetune_engine.runs.state import RunState
from finetune_engine.train.process import train
from finetune_engine.worker.client import Worker
from finetune_tui.guide.attached import choose_data_file, find_data_files
from finetune_tui.guide.log import BATCH_PACE, print_lines
from support import scenes, tasks, tiny
from support.encoders import build_encoder, write_data
from support.hub_stand_in import TOKEN, serving

pytestmark = pytest.mark.slow

NOTEBOOK = Path(__file__).parents[2] / "examples/finetune.ipynb"
SETTINGS = {"max_steps": 4, "eval_fraction": 0.1, "eval_samples": 0, "learning_rate": 5e-3}
KAGGLE_SECRETS = """
import os

class UserSecretsClient:
    def get_secret(self, label):
        return {"HF_TOKEN": os.environ["KAGGLE_USER_SECRETS_TOKEN"][::-1]}[label]
"""
NEW_BOX = """
import time
import psutil

psutil.Process.create_time = lambda process, real=psutil.Process.create_time: (
    time.time() if process.pid == 1 else real(process)
)
"""
"""Kaggle's twelve hours count from the first process's start, which on a test machine may be any time ago."""


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """Lay the folders out as Kaggle does, go to the working one, and return that of the inputs."""
    for name in ("input", "working"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("KAGGLE_CACHE_MOUNT_FOLDER", str(tmp_path / "input"))
    monkeypatch.setenv("FINETUNE_HOME", str(tmp_path / "home"))
    return tmp_path / "input"


@pytest.fixture
def attached_tickets(inputs, tickets):
    (inputs / "datasets/me/tickets").mkdir(parents=True)
    return Path(shutil.copy(tickets, inputs / "datasets/me/tickets"))


@pytest.fixture
def engine(monkeypatch):
    """Train in this process, which spares a launch. The run is asked to stop after the step `engine.stop_after`."""
    engine = SimpleNamespace(stop_after=None)

    def start(folder, _):
        folder.clear_requests()
        if engine.stop_after:
            folder.request_stop_after(engine.stop_after)
        train(folder)
        history.remember(folder)

    monkeypatch.setattr("finetune_engine.runs.control.start", start)
    return engine


@pytest.fixture
def kaggle_variables(tmp_path):
    """Return Kaggle's variables, with stand-ins for its secrets service and its clock."""
    (site := tmp_path / "site").mkdir()
    (site / "kaggle_secrets.py").write_text(KAGGLE_SECRETS)
    (site / "sitecustomize.py").write_text(NEW_BOX)
    return {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "KAGGLE_USER_SECRETS_TOKEN": TOKEN[::-1], "PYTHONPATH": str(site)}


def execute_notebook(environment, settings=None):
    """Execute the example as papermill does, with no stdin and up to the first error. Return its last cell's output."""
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    manager, client = start_new_kernel(env=environment)
    try:
        for cell in cells:
            messages = []
            source = "".join(cell["source"]).replace("settings={}", f"settings={settings or {}}")
            reply = client.execute_interactive(source, allow_stdin=False, output_hook=messages.append)
            if reply["content"]["status"] != "ok":
                break
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return SimpleNamespace(
        error=reply["content"].get("evalue"),
        log="".join(message["content"].get("text", "") for message in messages),
        displays=[message["content"]["data"] for message in messages if "display_data" in message["msg_type"]],
    )


def save_version(inputs, name):
    """Make the working folder a read-only input, as attaching a version's output does, and start with an empty one."""
    output = inputs / "notebooks/me" / name
    output.mkdir(parents=True)
    shutil.move("runs", output)
    for run in output.glob("runs/*"):
        run.chmod(0o555)
    (output / "__output__.json").write_text("[]")
    shutil.rmtree(os.environ["FINETUNE_HOME"])
    return output


def test_the_example_notebook_gives_a_file_of_labels_to_encoders(tmp_path, inputs, kaggle_variables):
    write_data(inputs / "topics.csv", "classification", 120)
    for entry in encoders():
        build_encoder(tmp_path / "hub" / entry.name)
    with serving(tmp_path / "hub", tmp_path / "hub-home") as environment:
        output = execute_notebook(environment | kaggle_variables)
    assert output.error is None, output.log

    (folder,) = map(RunFolder, Path("runs").iterdir())
    report = json.loads(folder.eval_file.read_text())
    assert report["tuned"]["accuracy"] > 0.9
    for words in ("Model: auto. It is the", "Tried all-MiniLM-L6-v2", f"Accuracy: {report['tuned']['accuracy']:.1%}"):
        assert words in output.log


def test_under_kaggles_variables_the_example_notebook_ends_with_a_scored_run(
    tmp_path, model, attached_tickets, kaggle_variables
):
    for entry in catalogue():  # Whichever is recommended, the stand-in gives the tiny model.
        shutil.copytree(model, tmp_path / "hub" / entry.name)
    with serving(tmp_path / "hub", tmp_path / "hub-home") as environment:
        output = execute_notebook(environment | kaggle_variables, {"family": "causal"})
    assert output.error is None, output.log

    (folder,) = map(RunFolder, Path("runs").iterdir())
    state = RunState.read(folder)
    assert (state.status, state.score.metric, state.score.rows) == ("finished", "accuracy", state.start.eval_examples)
    report = json.loads(folder.eval_file.read_text())
    assert report["tuned"]["loss"] < report["base"]["loss"]
    for words in (
        f"Data: {attached_tickets}. It is the only data file.",
        f"Model: {folder.read_spec().model}. It is the recommended one",
        "one of your labels. That is because the replies are short",
        "prompt from 'text', reply from 'label'",
        "Plan: ★ Best result",
        f"Accuracy: {report['tuned']['accuracy']:.1%}",
    ):
        assert words in output.log
    assert not set(output.log) & set("\r\x1b")
    (charts,) = output.displays
    assert "<svg" in charts["text/html"]
    assert TOKEN not in output.log
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_in_any_kernel_without_stdin_an_error_fails_the_cell():
    output = execute_notebook(dict(os.environ))
    assert output.error.startswith("No data was found")
    assert "Attach a file of examples" in output.log


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["a/faq.csv", "a/finetune_tui-0.1.0-py3-none-any.whl", "a/README.txt", "a/dataset-metadata.json"], "faq.csv"),
        (["my-test/train.csv", "my-test/test.csv", "my-test/sample_submission.csv"], "train.csv"),
        (["a/train/rows.jsonl", "a/dev/rows.jsonl", "a/data_description.txt"], "train/rows.jsonl"),
        (["a/faq.csv", "m/1/config.json", "m/1/merges.txt", "m/1/model.safetensors"], "faq.csv"),
        (["a/faq.csv", "n/runs/r/run.yaml", "n/runs/r/held_out/examples.jsonl", "n/__output__.json"], "faq.csv"),
        (["a/faq.csv", "b/faq.csv"], None),
        (["a/train.csv", "a/labels.csv"], None),
        (["a/test.csv", "a/dev.csv"], None),
    ],
)
def test_a_file_is_chosen_only_where_that_is_no_guess(inputs, names, chosen):
    for name in names:
        (inputs / name).parent.mkdir(parents=True, exist_ok=True)
        (inputs / name).touch()
    if chosen:
        assert choose_data_file(find_data_files([inputs]))[0].match(chosen)
        return
    with pytest.raises(finetune_tui.FinetuneError, match="Which data") as raised:
        choose_data_file(find_data_files([inputs]))
    assert all(str(inputs / name) in raised.value.cause for name in names)


@pytest.mark.parametrize(
    ("header", "settings", "message"),
    [
        (("one", "two", "three"), {}, r'Which columns .* notebook\(settings={"columns.prompt": "one", "columns.resp'),
        (("question",), {}, "prompts and no replies"),
        (("question", "answer"), {"epoch": 2}, "Did you mean 'epochs'"),
    ],
)
def test_what_only_the_user_can_decide_raises_before_a_run_is_made(inputs, model, header, settings, message):
    rows = [[f"{name} {thing}" for name in header] for thing in tiny.COLOURS]
    tiny.write_csv(inputs / "rows.csv", rows, header)
    with pytest.raises(finetune_tui.FinetuneError, match=message):
        finetune_tui.notebook(model, settings=settings, unattended=True)
    assert not Path("runs").exists()


def test_a_failed_run_raises_its_own_error(engine, model, attached_tickets):
    with pytest.raises(finetune_tui.FinetuneError, match="diverged"):
        finetune_tui.notebook(model, settings={"learning_rate": 1e30, "max_steps": 20}, unattended=True)


def test_a_stopped_version_does_not_fail_and_the_next_goes_on_from_its_output(
    engine, inputs, model, attached_tickets, capsys
):
    def run_cell(**changes):
        state = RunState.read(
            RunFolder.open(finetune_tui.notebook(model, settings=SETTINGS | changes, unattended=True))
        )
        assert state.folder.path.parent == Path("runs").resolve()
        return state, capsys.readouterr().out

    engine.stop_after = 1
    first, log = run_cell()
    assert (first.status, first.score) == ("stopped", None)
    assert "attach this version's output" in log
    save_version(inputs, "first")

    engine.stop_after = 2
    assert run_cell(keep_checkpoints=1)[0].folder.read_spec().keep_checkpoints == 1
    save_version(inputs, "second")

    engine.stop_after = None
    last, log = run_cell()
    assert (last.folder.path.name, last.start.step, last.status) == (first.folder.path.name, 2, "finished")
    assert last.score.step == 4
    assert f"Going on with {inputs}/notebooks/me/second/" in log


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("settings", "This cell gives another value for max_steps."),
        ("data", "None of the data files here is its data."),
        ("status", "It is finished."),
    ],
)
def test_an_attached_run_that_is_not_the_cells_is_passed_over_with_the_reason(
    engine, inputs, classifier_run, model, capsys, change, reason
):
    earlier = RunFolder(shutil.copytree(classifier_run.path, inputs / "old/runs/earlier"))
    (earlier.checkpoints_dir / "step-00000030").mkdir()
    if change != "status":
        earlier.emit(events.End(status="stopped"))
    data = None if change == "data" else earlier.read_spec().data
    tiny.write_csv(inputs / "other.csv", tasks.TICKETS)
    engine.stop_after = 1
    settings = {"max_steps": 7 if change == "settings" else 60}
    folder = RunFolder.open(finetune_tui.notebook(model, data, settings=settings, unattended=True))
    assert folder.path.name != "earlier"
    assert f"{earlier.path} is not resumed. {reason}" in capsys.readouterr().out


def test_at_the_time_limit_scoring_gives_way_so_that_the_notebook_ends(
    engine, model, attached_tickets, monkeypatch, capsys
):
    monkeypatch.setattr("finetune_tui.guide.unattended.detect_platform", lambda: Platform(name="Kaggle", ends_at=1))
    state = RunState.read(RunFolder.open(finetune_tui.notebook(model, settings=SETTINGS, unattended=True)))
    assert (state.status, state.score) == ("finished", None)
    assert "too near to score" in capsys.readouterr().out


def test_twelve_hours_of_steps_make_a_short_log(capsys):
    folder = scenes.write_run("run", 1, 2e-4, modified_time=1)
    folder.events_file.unlink()
    steps = 4320
    folder.emit(events.Start(step=0, total_steps=steps, train_examples=1, eval_examples=0, trainable_parameters=1))
    for step in range(1, steps + 1):
        figures = {"loss": 1, "learning_rate": 1, "grad_norm": 1, "tokens": 1, "seconds": 10}
        folder.emit(events.Step(step=step, time=10 * step, **figures))
    print_lines(RunState(folder), sys.stdout, BATCH_PACE)
    lines = capsys.readouterr().out.splitlines()
    assert 12 * 60 / 6 <= len(lines) <= 200
    assert lines[-1].startswith("Step 4320/4320")


def test_a_command_on_kaggle_opens_a_gated_model_with_the_secret_and_never_writes_it(
    tmp_path, model, kaggle_variables, monkeypatch, command
):
    shutil.copytree(model, tmp_path / "hub/owner/gated")
    monkeypatch.syspath_prepend(kaggle_variables["PYTHONPATH"])
    with serving(tmp_path / "hub", tmp_path / "hub-home") as environment:
        monkeypatch.setattr(os, "environ", environment | kaggle_variables)
        try:
            printed = command("plan", "--model", "owner/gated", "--out", "run")
        finally:
            sys.modules.pop("kaggle_secrets", None)
    assert TOKEN not in printed.stdout + printed.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(("own", "expected"), [(None, "secret"), ("variable", "own"), ("login", None)])
def test_colabs_secret_reaches_the_python_api_unless_the_user_has_a_token(tmp_path, monkeypatch, own, expected):
    userdata = ModuleType("userdata")
    userdata.get = {"HF_TOKEN": "secret\n"}.get
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("colab"))
    monkeypatch.setitem(sys.modules, "google.colab.userdata", userdata)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    monkeypatch.setattr(os, "environ", environment | {"HF_HOME": str(tmp_path)})
    if own == "variable":
        os.environ["HF_TOKEN"] = "own"
    elif own == "login":
        (tmp_path / "token").write_text("own")
    with Worker():
        assert os.environ.get("HF_TOKEN") == expected
