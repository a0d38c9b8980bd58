import pytest

from support.helpers import inspect


@pytest.fixture(scope="session")
def report(model, pairs):
    """A real data report. Tests plan for copies of it with other sizes."""
    return inspect(model, pairs, 0)
