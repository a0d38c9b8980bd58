"""Estimates follow the forward path that will really run."""

import pytest

from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.plan.forecast import PlanFacts
from support.planning import H100, QWEN, plan_on


def limited_to(path):
    return QWEN.model_copy(update={"fastest_forward": path})


@pytest.mark.parametrize("path", ["packed", "padded", "plain"])
def test_the_fastest_forward_path_that_the_model_can_take_is_chosen(path):
    option = plan_on(limited_to(path), H100).recommended
    assert option.spec.forward == path
    assert "architecture" in option.choices["forward"]
    assert not any("forward" in warning for warning in option.warnings)


def test_a_slower_forward_path_that_the_user_set_is_kept():
    option = plan_on(QWEN, H100, forward="plain").recommended
    assert option.spec.forward == "plain"
    assert not any("forward" in warning for warning in option.warnings)


@pytest.mark.parametrize(("machine", "facts"), [(H100, limited_to("plain")), (machine_from_gpu_name("Gaudi2"), QWEN)])
def test_a_forward_path_that_cannot_run_is_estimated_as_the_one_that_will(machine, facts):
    made = plan_on(facts, machine, forward="packed", micro_batch_tokens=4096)
    asked = made.recommended
    plain = plan_on(facts, machine, micro_batch_tokens=4096).recommended
    assert (asked.spec.forward, plain.spec.forward) == ("packed", "plain")
    assert (asked.memory, asked.seconds) == (plain.memory, plain.seconds)
    assert any("estimated for forward=plain" in warning for warning in asked.warnings)

    every_logit_in_fp32 = 4 * 4096 * QWEN.vocab_size
    assert (
        asked.memory.loss > every_logit_in_fp32 > plan_on(QWEN, H100, micro_batch_tokens=4096).recommended.memory.loss
    )
    kept = PlanFacts(model=facts, workload=made.workload, data=None)
    assert kept.forecast(asked.spec, machine).peak_bytes == kept.forecast(plain.spec, machine).peak_bytes
    assert kept.what_would_fit(asked.spec, machine.kind) == kept.what_would_fit(plain.spec, machine.kind)
