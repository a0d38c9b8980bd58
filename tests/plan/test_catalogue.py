"""The catalogue's shapes stand in for its models' configs."""

import pytest

from finetune_engine.contract.presets import catalogue
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.plan.catalogue import best_fit, facts_of


def test_the_catalogues_shapes_give_its_sizes_and_what_fits():
    for entry in catalogue():
        size = float(entry.size[:-1]) * {"M": 1e6, "B": 1e9}[entry.size[-1]]
        assert facts_of(entry).parameters == pytest.approx(size, rel=0.08)
    assert [best_fit(catalogue()[index], machine_from_gpu_name("T4")) for index in (0, -2)] == ["Full", "QLoRA"]
