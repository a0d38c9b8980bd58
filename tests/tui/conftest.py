import asyncio
import gc
import io
import json
import sys
from types import SimpleNamespace

import datasets
import pytest
from textual.pilot import Pilot

from finetune_tui import cli
from support.forking import forked_workers
from support.piloting import one_key_at_a_time


@pytest.fixture(autouse=True)
def _quick_pilot(monkeypatch):
    """Wait for each key to be handled, and not for animations or for an idle CPU."""
    monkeypatch.setattr("textual.constants.TEXTUAL_ANIMATIONS", "none")
    monkeypatch.setattr("textual.app.wait_for_idle", asyncio.sleep)
    monkeypatch.setattr(Pilot, "press", one_key_at_a_time(Pilot.press))


@pytest.fixture(scope="module", autouse=True)
def _cheap_garbage_collection():
    """Textual makes much garbage, and each full collection would also visit every object of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def halves():
    """Save a dataset with two splits, neither of which is called train, and return its path."""
    splits = {name: datasets.Dataset.from_dict({"prompt": [name], "response": ["yes"]}) for name in ("left", "right")}
    datasets.DatasetDict(splits).save_to_disk("halves")
    return "halves"


@pytest.fixture(scope="module", autouse=True)
def _forked_workers():
    with forked_workers():
        yield


@pytest.fixture
def command(capsys, monkeypatch):
    """Return a function that runs a command in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        actual_status = cli.run([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert actual_status == status, stdout + stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)

    return run


@pytest.fixture
def command_json(command):
    return lambda *arguments: json.loads(command(*arguments, "--json").stdout)
