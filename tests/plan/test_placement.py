"""Each machine gets a strategy and GPUs that suit it."""

import pytest
import yaml

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import recipe, recipes
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware import Gpu, Machine
from finetune_engine.runs.create import make_request
from finetune_engine.runs.launch import plan_launch
from finetune_engine.util.units import GIB
from support.helpers import HOST, gaudi_machine, gpu_machine
from support.planning import L4S, T4S, known_model, plan_on


@pytest.mark.parametrize(
    ("name", "model_name", "machine", "expected"),
    [
        ("qwen2-0.5b-full", "qwen2-0.5b", T4S, ("full", "ddp", 2, "fp16")),
        ("qwen2-0.5b-full", "qwen2-0.5b", L4S, ("full", "ddp", 4, "bf16")),
        ("mistral-7b-fsdp", "mistral-7b", L4S, ("full", "fsdp", 4, "bf16")),
        ("llama3-8b-lora", "llama-8b", gpu_machine(40), ("lora", "single", 1, "bf16")),
        ("neox-20b-qlora-gaudi", "neox-20b", gaudi_machine(8), ("qlora", "single", 1, "bf16")),
        ("gpt2-xl-zero2-gaudi", "gpt2-xl", gaudi_machine(8), ("full", "zero2", 8, "bf16")),
    ],
)
def test_each_recipe_fits_the_machine_that_it_was_made_for(name, model_name, machine, expected):
    settings = {
        key: value for key, value in recipe(name).with_overrides({"data": None}).items() if key not in ("model", "data")
    }
    option = plan_on(known_model(model_name), machine, **settings).recommended
    assert (option.spec.method, option.spec.strategy, option.spec.devices, option.spec.precision) == expected
    assert any("not run on Gaudi" in warning for warning in option.warnings) == ("gaudi" in name)


def test_a_recipes_own_data_settings_give_way_with_its_data():
    assert all(make_request(entry.with_overrides({})).data for entry in recipes().values())
    own = make_request(recipe("gpt2-xl-zero2-gaudi").with_overrides({"data": "mine.txt", "epochs": "2"}))
    assert (own.data_config, own.eval_data, own.epochs, own.strategy) == (None, None, 2, "zero2")
    with pytest.raises(InputError, match="mistral-7b-fsdp"):
        recipe("mistral")


def test_a_model_too_large_for_one_gpu_is_split_and_zero2_is_never_recommended_on_nvidia():
    mistral = known_model("mistral-7b")
    fitting = {option.name for option in plan_on(mistral, L4S).options if option.fits}
    assert fitting == {"Full + FSDP", "LoRA + DDP", "LoRA + FSDP", "QLoRA + DDP", "QLoRA + FSDP"}
    assert plan_on(mistral, L4S, method="lora").recommended.spec.strategy == "ddp"
    assert plan_on(mistral, gpu_machine(22), method="full").recommended is None


def test_busy_and_unlike_gpus_are_left_out_unless_asked_for():
    free_gib = [("L4", 3), ("L4", 22), ("T4", 14), ("L4", 21)]
    gpus = [
        Gpu(name=name, uuid=f"GPU-{n}", total_bytes=24 * GIB, free_bytes=free * GIB)
        for n, (name, free) in enumerate(free_gib)
    ]
    machine = Machine(gpus=gpus, host=HOST)
    option = plan_on(known_model("qwen2-0.5b"), machine).recommended
    assert option.capacity_bytes == 21 * GIB
    assert (
        yaml.safe_load(plan_launch(RunFolder.at("run"), option.spec, machine).accelerate_yaml())["gpu_ids"]
        == "GPU-1,GPU-3"
    )
    assert plan_on(known_model("qwen2-0.5b"), machine, devices=3).recommended.capacity_bytes == 14 * GIB
