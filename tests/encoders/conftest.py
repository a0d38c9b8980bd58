from functools import cache

import pytest

from support.encoders import build_encoder, write_data
from support.helpers import train_here


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return build_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, bert):
    """Return a function that gives the state of a finished run. Tests must leave it as it is."""

    @cache
    def run(task, method="head"):
        folder = tmp_path_factory.mktemp(f"{task}-{method}")
        tuning = {} if method == "head" else {"learning_rate": 3e-3, "max_steps": 90}
        return train_here(folder / "run", bert, write_data(folder / "data.csv", task, 200), method=method, **tuning)

    return run
