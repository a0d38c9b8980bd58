import pytest
from textual.pilot import Pilot

from piloting import one_key_at_a_time


@pytest.fixture(autouse=True)
def _patient_pilot(monkeypatch):
    monkeypatch.setattr(Pilot, "press", one_key_at_a_time(Pilot.press))
