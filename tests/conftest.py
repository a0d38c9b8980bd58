import contextlib
import os
from pathlib import Path

import psutil
import pytest
import torch

from support import tiny
from support.helpers import train_here


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Tests touch neither the user's cache and list of runs, nor, unless asked to, their GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_HOME", str(tmp_path_factory.mktemp("home")))
        if os.environ.get("FINETUNE_TEST_DEVICE") != "cuda":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        # Tiny models gain nothing from more, and crawl when threads compete for a core.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for process in psutil.process_iter(["cmdline"]):  # A failed test may leave a detached run behind.
        if any(part.startswith(f"{tmp_path}/") for part in process.info["cmdline"] or []):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.build_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return tiny.write_csv(tmp_path_factory.mktemp("data") / "colours.csv", tiny.PAIRS)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, model, pairs):
    """A run that has learnt the colours. Tests must leave it as it is."""
    path = tmp_path_factory.mktemp("finished") / "run"
    return train_here(path, model, pairs, method="full", learning_rate=3e-3, max_steps=80).folder


@pytest.fixture(scope="session")
def corpus():
    if not (path := os.environ.get("FINETUNE_CORPUS")):
        pytest.skip("FINETUNE_CORPUS is not set")
    return Path(path)
