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


def test_fused_experts_are_not_counted_as_quantised():
    option = plan_on(known_model("qwen3-moe"), "H100", method="qlora").recommended
    assert option.memory.weights > 2 * 0.95 * known_model("qwen3-moe").parameters
