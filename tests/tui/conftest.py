import datasets
import pytest
from textual.pilot import Pilot

from support.piloting import one_key_at_a_time


@pytest.fixture(autouse=True)
def _patient_pilot(monkeypatch):
    monkeypatch.setattr(Pilot, "press", one_key_at_a_time(Pilot.press))


@pytest.fixture
def halves():
    """A saved dataset with two splits, of which neither is called train."""
    splits = {name: datasets.Dataset.from_dict({"prompt": [name], "response": ["yes"]}) for name in ("left", "right")}
    datasets.DatasetDict(splits).save_to_disk("halves")
    return "halves"
