"""The planner recommends the best method that fits, keeps the user's settings, and rejects impossible ones."""

import pytest
import transformers

from finetune_engine.contract.errors import InputError
from support import tiny
from support.helpers import gpu_machine, plan_for, train_here


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    """Mistral-7B's config, which is transformers' default for that architecture."""
    folder = tmp_path_factory.mktemp("seven-b")
    transformers.MistralConfig().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("gib", "method"), [(180, "full"), (40, "lora"), (14.5, "qlora"), (4, None)])
def test_the_best_method_that_fits_is_recommended(seven_b, gib, method):
    plan = plan_for(seven_b, machine=gpu_machine(gib))
    assert plan.model.parameters == 7_241_732_096
    assert (plan.recommended and plan.recommended.spec.method) == method
    assert all("Needs" in option.verdict for option in plan.options if not option.fits)


def test_few_examples_get_an_adapter_even_where_full_fits(model, pairs):
    recommended = plan_for(model, pairs, gpu_machine()).recommended
    assert recommended.spec.method == "lora"
    assert "20 examples" in recommended.verdict


def test_what_the_user_sets_is_kept_and_the_rest_has_a_reason(model, pairs):
    option = plan_for(model, pairs, learning_rate=0.123, micro_batch_tokens=7, method="qlora").recommended
    assert (option.spec.learning_rate, option.spec.micro_batch_tokens, option.spec.method) == (0.123, 7, "qlora")
    assert "learning_rate" not in option.choices
    assert {"batch_size", "epochs", "precision"} <= option.choices.keys()


@pytest.mark.parametrize(("rows", "settings", "size"), [(100, {}, 4), (2000, {"epochs": 1}, 8), (2000, {}, 16)])
def test_a_short_run_takes_smaller_steps(tmp_path, model, rows, settings, size):
    data = tiny.write_csv(tmp_path / "rows.csv", [(f"Row {n}", "yes") for n in range(rows)])
    assert plan_for(model, data, **settings).recommended.spec.batch_size == size


@pytest.mark.parametrize("size", [2, 64])
def test_a_shared_prefix_is_counted_once_a_step_whatever_its_size(tmp_path, model, size):
    data = tiny.write_csv(tmp_path / "rows.csv", [("q" * 100 + chr(33 + n), "blue") for n in range(90)])
    plan = plan_for(model, data, batch_size=size)
    prefix = 103
    expected = prefix + size * (plan.workload.mean_length - prefix)
    assert plan.workload.tokens_per_step(plan.recommended.spec) == pytest.approx(expected, rel=0.01)


def test_an_option_is_found_again_in_a_later_plan_although_another_has_its_name(seven_b):
    before, after = (plan_for(seven_b, machine=gpu_machine(40), method="lora", seed=seed) for seed in (0, 1))
    assert [option.name for option in before.options[:2]] == ["LoRA", "LoRA"]
    assert [after.counterpart(option) for option in before.options] == after.options


def test_a_method_that_does_not_fit_is_refused_with_one_that_does(seven_b):
    with pytest.raises(InputError, match="method=lora"):
        plan_for(seven_b, machine=gpu_machine(40), method="full").require_recommended()


@pytest.mark.parametrize(
    ("settings", "message"), [({"max_length": 300}, "handles 256 tokens"), ({"lora__targets": "query"}, "q_proj")]
)
def test_settings_that_the_model_cannot_take_are_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        plan_for(model, **settings)


def test_an_encoder_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Not a causal language model"):
        plan_for(tmp_path)


def test_data_with_no_tokenizer_to_read_it_is_refused(seven_b, tmp_path):
    with pytest.raises(InputError, match="tokenizer"):
        plan_for(seven_b, tiny.write_csv(tmp_path / "data.csv", tiny.PAIRS))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_an_adapter_has_the_planned_size(tmp_path, pairs, architecture):
    model = tiny.build_model(tmp_path / "model", architecture)
    planned = plan_for(model, pairs, method="lora").recommended.memory.gradients
    assert 4 * train_here("run", model, pairs, method="lora", max_steps=1).start.trainable_parameters == planned


def test_qlora_is_refused_where_it_would_quantise_nothing(tmp_path):
    transformers.FalconConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="can quantise none"):
        plan_for(tmp_path, method="qlora")
