"""The model state is counted as the engine creates it."""

import pytest

from support import tiny
from support.helpers import plan_for, train_here
from support.planning import known_model, plan_on


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_an_adapter_has_the_planned_size(tmp_path, pairs, architecture):
    model = tiny.build_model(tmp_path / "model", architecture)
    planned = plan_for(model, pairs, method="lora").recommended.memory.gradients
    assert 4 * train_here("run", model, pairs, method="lora", max_steps=1).start.trainable_parameters == planned


@pytest.mark.parametrize(("settings", "bytes_per_weight"), [({}, 0.56), ({"quant__experts": False}, 1.97)])
def test_experts_are_counted_in_4_bits_unless_that_is_switched_off(settings, bytes_per_weight):
    model = known_model("qwen3-moe")
    option = plan_on(model, "H100", method="qlora", **settings).recommended
    assert option.memory.weights / model.parameters == pytest.approx(bytes_per_weight, abs=0.01)
