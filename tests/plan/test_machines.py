"""Known models get the expected plans on known machines, and every plan on any machine is valid."""

import random
import re

import pytest
import transformers

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import catalogue
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Platform
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.model.facts import describe_model
from finetune_engine.plan.catalogue import best_fit, facts_of
from finetune_engine.plan.checks import settings_error
from finetune_engine.plan.recommend import make_plan
from finetune_engine.plan.state import SHARDED_STRATEGIES
from finetune_engine.util.units import GIB
from support.helpers import cli_json, gaudi_machine, gpu_machine, inspect, plan_for, request_for

LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
CONFIGS = {
    "mistral-7b": transformers.MistralConfig(),
    "qwen2-0.5b": transformers.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "llama-8b": transformers.LlamaConfig(intermediate_size=14336, **LLAMA),
    "llama-70b": transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **LLAMA
    ),
    "neox-20b": transformers.GPTNeoXConfig(),
    "gpt2-xl": transformers.GPT2Config(n_embd=1600, n_layer=48, n_head=25),
    "qwen3-moe": transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
}


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    for name, config in CONFIGS.items():
        config.save_pretrained(tmp_path_factory.getbasetemp() / name)
    return {name: describe_model(request_for(tmp_path_factory.getbasetemp() / name)) for name in CONFIGS}


def plan(model, machine, data=None, **settings):
    return make_plan(
        request_for(model.name, **settings),
        machine_from_gpu_name(machine) if isinstance(machine, str) else machine,
        model,
        data,
    )


@pytest.mark.parametrize(
    ("model", "machine", "settings", "expected"),
    [
        ("mistral-7b", "4xL4", {}, "full fsdp 4 bf16"),
        ("mistral-7b", "4xA10G", {}, "full fsdp 4 bf16"),
        ("qwen2-0.5b", "2xT4", {}, "full ddp 2 fp16"),
        ("llama-8b", "2xT4", {}, "q?lora (ddp|fsdp) 2 fp16"),
        ("llama-70b", "4xL4", {}, "qlora fsdp 4 bf16"),
        ("neox-20b", "1xGaudi2", {"method": "qlora"}, "qlora single 1 bf16"),
        ("gpt2-xl", "8xGaudi2", {"strategy": "zero2"}, "full zero2 8 bf16"),
    ],
)
def test_known_models_get_the_expected_plan(facts, model, machine, settings, expected):
    spec = plan(facts[model], machine, **settings).recommended.spec
    assert re.fullmatch(expected, f"{spec.method} {spec.strategy} {spec.devices} {spec.precision}")
    assert "8bit" not in spec.optimizer


def test_what_does_not_fit_says_by_how_much_and_what_would(facts):
    (full,) = [option for option in plan(facts["mistral-7b"], "L4").options if option.spec.method == "full"]
    assert re.fullmatch(r"Needs [\d.]+ GiB, has 22.0 GiB\.", full.verdict)
    assert "larger machine: it fits" in plan(facts["llama-70b"], "1xT4").does_not_fit_error().next_step
    advice = (
        plan(facts["llama-8b"], "T4", max_length=8192, activation_checkpointing=False).does_not_fit_error().next_step
    )
    assert advice == "Leave activation_checkpointing unset."
    length = int(
        re.search(
            r"max_length=(\d+)", plan(facts["mistral-7b"], "T4", max_length=32768).does_not_fit_error().next_step
        )[1]
    )
    assert [bool(plan(facts["mistral-7b"], "T4", max_length=n).recommended) for n in (length, 2 * length)] == [
        True,
        False,
    ]


def test_each_goal_is_served_by_the_option_that_is_best_at_it(facts):
    made = plan(facts["mistral-7b"], "4xL4")
    fitting = [option for option in made.options if option.fits]
    assert made.best_for("fastest").seconds == min(option.seconds for option in fitting) < made.recommended.seconds
    assert made.best_for("least memory").memory.total == min(option.memory.total for option in fitting) < 6 * GIB


def test_fused_experts_are_not_counted_as_quantised(facts):
    option = plan(facts["qwen3-moe"], "H100", method="qlora").recommended
    assert option.memory.weights > 2 * 0.95 * facts["qwen3-moe"].parameters


def test_the_hosts_ram_the_platforms_disk_and_its_clock_are_weighed(facts, model, pairs):
    little_ram = (machine := machine_from_gpu_name("4xH100")).model_copy(
        update={"host": machine.host.model_copy(update={"ram_free_bytes": 32 * GIB})}
    )
    refused = plan(facts["qwen3-moe"], little_ram, method="lora", strategy="fsdp")
    assert re.search(r"Loading needs [\d.]+ GiB of RAM, and 32.0 GiB is free", refused.does_not_fit_error().cause)

    kaggle = machine_from_gpu_name("2xT4").model_copy(
        update={"platform": Platform(name="Kaggle", quota_bytes=20 * 10**9, time_limit_seconds=43200)}
    )
    data = inspect(model, pairs, 0).model_copy(update={"example_count": 10**6, "tokens": 10**9, "longest": 1000})
    assert plan(facts["qwen2-0.5b"], kaggle, data).recommended.spec.keep_checkpoints == 1
    warnings = " ".join(plan(facts["qwen2-0.5b"], kaggle, data, keep_checkpoints=2).recommended.warnings)
    assert "18.6 GiB can be used on Kaggle" in warnings
    assert "likely to pass the 12h 00m" in warnings


@pytest.mark.parametrize("seed", range(60))
def test_a_recommendation_fits_is_a_valid_spec_and_survives_more_memory(facts, model, pairs, seed):
    draw = random.Random(seed)
    base = facts[draw.choice(list(CONFIGS))]
    count = draw.choice([1, 1, 2, 4, 8])
    gib = draw.uniform(4, 90)
    capability = draw.choice([(7, 5), (8, 9), None])
    choices = {
        "method": ["full", "lora", "qlora"],
        "batch_size": [1, 8, 512],
        "max_length": [64, 1024],
        "lora__rank": [4, 256],
    }
    choices |= {
        "optimizer": ["torch", "8bit"],
        "activation_checkpointing": [True, False, 3],
        "micro_batch_tokens": [100, 30000],
    }
    settings = {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.25}
    examples = int(10 ** draw.uniform(1, 6))
    longest = draw.randint(20, 1024)
    sizes = {
        "example_count": examples,
        "tokens": examples * longest // 2,
        "trained_tokens": examples * 5,
        "longest": longest,
    }
    data = (
        inspect(model, pairs, 0).model_copy(update=sizes | {"shared_fraction": draw.random() * 0.9})
        if seed % 2
        else None
    )
    fitting = []
    for scale in (1, 1.1, 2):
        machine = gpu_machine(gib * scale, capability, count) if capability else gaudi_machine(count, gib * scale)
        try:
            made = plan(base, machine, data, **settings)
        except InputError as error:
            assert error.title == "These settings cannot work here"  # noqa: PT017 - either outcome is allowed
            return
        fitting.append({(o.spec.method, o.spec.strategy in SHARDED_STRATEGIES) for o in made.options if o.fits})
        for option in (option for option in made.options if option.goals):
            assert option.memory.total <= gib * scale * GIB
            assert min(option.memory) >= 0
            assert Spec.from_keys(option.spec.by_key(), option.spec.set_by_user) == option.spec
            assert settings_error(option.spec, machine) is None
            assert all(option.spec.by_key()[key.replace("__", ".")] == value for key, value in settings.items())
    assert fitting[0] <= fitting[1] <= fitting[2]


def test_parameter_counts_are_the_published_ones(corpus):
    listed = re.findall(r"\| (\S+--\S+) \| ([\d,]+) \|", (corpus / "model-configs/SOURCES.md").read_text())
    counted = [
        (name, f"{describe_model(request_for(corpus / 'model-configs' / name)).parameters:,}") for name, _ in listed
    ]
    assert counted == listed != []


def test_the_catalogues_shapes_give_its_sizes_and_what_fits():
    for entry in catalogue():
        size = float(entry.size[:-1]) * {"M": 1e6, "B": 1e9}[entry.size[-1]]
        assert facts_of(entry).parameters == pytest.approx(size, rel=0.08)
    assert [best_fit(catalogue()[index], machine_from_gpu_name("T4")) for index in (0, -2)] == ["Full", "QLoRA"]


def test_the_command_plans_for_a_machine_that_is_not_here(facts):
    made = cli_json("plan", "--model", facts["mistral-7b"].name, "--hardware", "4xl4")
    assert (made["recommended"]["strategy"], made["recommended"]["goals"]) == ("fsdp", ["best quality"])
    with pytest.raises(InputError, match="The GPUs are P100"):
        machine_from_gpu_name("4xL5")


def test_a_licence_is_read_and_remote_code_waits_for_a_yes(tmp_path):
    CONFIGS["gpt2-xl"].save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    assert plan_for(tmp_path).model.license == "mit"
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        plan_for(tmp_path)
