"""Encoders train and answer on a device that refuses host tensors."""

import pytest

from support.encoders import build_encoder, read_rows, write_data
from support.helpers import losses, train_here

SETTINGS = {"method": "full", "learning_rate": 3e-3, "max_steps": 3}


def test_an_encoder_learns_in_half_precision_as_on_the_cpu_and_answers_there(train_on, command, tmp_path):
    bert, data = build_encoder(tmp_path / "bert"), write_data("data.csv", "multilabel", 40)
    expected = train_here("on-cpu", bert, data, **SETTINGS)
    state = train_on(bert, data, **SETTINGS)
    assert state.folder.read_spec().precision in ("fp16", "bf16")
    assert losses(state) == pytest.approx(losses(expected), rel=1e-2)
    assert state.candidates[0].score == pytest.approx(expected.candidates[0].score)
    command("predict", "run", data, "--out", "out.csv")
    assert all(row["prediction"].startswith("[") for row in read_rows("out.csv"))
