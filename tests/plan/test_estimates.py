"""The planner's choices and estimates follow what will really run: the forward path, the precision and the saves."""

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import catalogue
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.plan.catalogue import facts_of
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.plan.recommend import make_plan
from finetune_engine.runs.launch import check_launchable

QWEN = next(facts_of(entry) for entry in catalogue() if entry.name == "Qwen/Qwen2.5-0.5B-Instruct")
H100 = machine_from_gpu_name("H100")


def plan(machine=H100, facts=QWEN, **settings):
    return make_plan(Spec.request({"model": facts.name, **settings}), machine, facts, None)


def limited_to(path):
    return QWEN.model_copy(update={"fastest_forward": path})


@pytest.mark.parametrize("path", ["packed", "padded", "plain"])
def test_the_fastest_forward_path_that_the_model_can_take_is_chosen(path):
    option = plan(facts=limited_to(path)).recommended
    assert option.spec.forward == path
    assert "architecture" in option.choices["forward"]
    assert not any("forward" in warning for warning in option.warnings)


def test_a_slower_forward_path_that_the_user_set_is_kept():
    option = plan(forward="plain").recommended
    assert option.spec.forward == "plain"
    assert not any("forward" in warning for warning in option.warnings)


@pytest.mark.parametrize(("machine", "facts"), [(H100, limited_to("plain")), (machine_from_gpu_name("Gaudi2"), QWEN)])
def test_a_forward_path_that_cannot_run_is_estimated_as_the_one_that_will(machine, facts):
    made = plan(machine, facts, forward="packed", micro_batch_tokens=4096)
    asked = made.recommended
    plain = plan(machine, facts, micro_batch_tokens=4096).recommended
    assert (asked.spec.forward, plain.spec.forward) == ("packed", "plain")
    assert (asked.memory, asked.seconds) == (plain.memory, plain.seconds)
    assert any("estimated for forward=plain" in warning for warning in asked.warnings)

    every_logit_in_fp32 = 4 * 4096 * QWEN.vocab_size
    assert asked.memory.loss > every_logit_in_fp32 > plan(micro_batch_tokens=4096).recommended.memory.loss
    kept = PlanFacts(model=facts, workload=made.workload, data=None)
    assert kept.forecast(asked.spec, machine).peak_bytes == kept.forecast(plain.spec, machine).peak_bytes
    assert kept.what_would_fit(asked.spec, machine.kind) == kept.what_would_fit(plain.spec, machine.kind)


@pytest.mark.parametrize(
    ("model_types", "precision"),
    [
        ("gemma3 gemma3_text gemma3n gemma3n_text gemma4 gemma4_text", "fp32"),
        ("qwen3_5 qwen3_5_moe qwen3_moe glm4_moe glm4_moe_lite gpt_oss", "fp32"),
        ("gemma2 qwen3 qwen2_moe glm4 gpt2 llama", "fp16"),
    ],
)
def test_only_the_families_that_overflow_fp16_are_kept_out_of_it(model_types, precision):
    for model_type in model_types.split():
        facts = QWEN.model_copy(update={"architecture": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]})
        assert plan(machine_from_gpu_name("T4"), facts).recommended.spec.precision == precision, model_type


@pytest.mark.parametrize(("version", "expected"), [((2, 9), "bf16"), ((2, 10), "fp32"), (None, "fp32")])
def test_bf16_gradients_are_summed_in_fp32_only_where_torch_can(version, expected):
    option = plan(H100.model_copy(update={"torch_version": version}), method="full", batch_size=512).recommended
    assert option.spec.gradient_sum == expected
    assert any("summed in bf16" in warning for warning in option.warnings) == (expected == "bf16")


def test_fp32_sums_of_bf16_gradients_are_refused_on_an_older_torch_at_planning_and_at_launch():
    older = H100.model_copy(update={"torch_version": (2, 8)})
    with pytest.raises(InputError, match="--set gradient_sum=bf16"):
        plan(older, method="full", gradient_sum="fp32")
    with pytest.raises(InputError, match=r"needs torch 2\.10"):
        check_launchable(plan(method="full", batch_size=512).recommended.spec, older)
    assert plan(older, method="lora", gradient_sum="fp32").recommended.fits


def test_every_checkpoint_adds_its_time_to_the_estimate():
    def seconds(**settings):
        return plan(method="full", max_steps=100, **settings).recommended.seconds

    never = seconds(save_every_minutes=10**6)
    one_checkpoint = 10 * QWEN.parameters / 300e6  # bf16 weights and two fp32 moments, at 300 MB a second.
    assert seconds(save_every_minutes=10**6, save_every_steps=20) - never == pytest.approx(5 * one_checkpoint)
    assert seconds(save_every_minutes=1e-6) - never == pytest.approx(99 * one_checkpoint)
