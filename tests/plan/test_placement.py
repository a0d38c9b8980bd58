"""Each machine gets a strategy that suits it, and configs that accelerate accepts."""

import json
import socket

import pytest
import transformers
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import recipe, recipes
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware import Gpu, Machine
from finetune_engine.runs.create import make_request
from finetune_engine.runs.launch import check_launchable, plan_launch
from finetune_engine.util.units import GIB
from support.helpers import CPU_MACHINE, HOST, gaudi_machine, gpu_machine, plan_folder, plan_for

T4S = gpu_machine(14.5, (7, 5), 2)
L4S = gpu_machine(22, count=4)
SHAPES = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
CONFIGS = {
    "qwen2-0.5b-full": transformers.Qwen2Config(
        **SHAPES, num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True
    ),
    "mistral-7b-fsdp": transformers.MistralConfig(),
    "llama3-8b-lora": transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8),
    "neox-20b-qlora-gaudi": transformers.GPTNeoXConfig(),
    "gpt2-xl-zero2-gaudi": transformers.GPT2Config(n_embd=1600, n_layer=48, n_head=25),
}


@pytest.mark.parametrize(
    ("name", "machine", "expected"),
    [
        ("qwen2-0.5b-full", T4S, ("full", "ddp", 2, "fp16")),
        ("qwen2-0.5b-full", L4S, ("full", "ddp", 4, "bf16")),
        ("mistral-7b-fsdp", L4S, ("full", "fsdp", 4, "bf16")),
        ("llama3-8b-lora", gpu_machine(40), ("lora", "single", 1, "bf16")),
        ("neox-20b-qlora-gaudi", gaudi_machine(8), ("qlora", "single", 1, "bf16")),
        ("gpt2-xl-zero2-gaudi", gaudi_machine(8), ("full", "zero2", 8, "bf16")),
    ],
)
def test_each_recipe_fits_the_machine_that_it_was_made_for(tmp_path, name, machine, expected):
    CONFIGS[name].save_pretrained(tmp_path)
    settings = {key: value for key, value in recipe(name).under({"data": None}).items() if key not in ("model", "data")}
    option = plan_for(tmp_path, machine=machine, **settings).recommended
    assert (option.spec.method, option.spec.strategy, option.spec.devices, option.spec.precision) == expected
    assert any("not run on Gaudi" in warning for warning in option.warnings) == ("gaudi" in name)


def test_a_recipes_own_data_settings_give_way_with_its_data():
    assert all(make_request(entry.under({})).data for entry in recipes().values())
    own = make_request(recipe("gpt2-xl-zero2-gaudi").under({"data": "mine.txt", "epochs": "2"}))
    assert (own.data_config, own.eval_data, own.epochs, own.strategy) == (None, None, 2, "zero2")
    with pytest.raises(InputError, match="mistral-7b-fsdp"):
        recipe("mistral")


def test_a_model_too_large_for_one_gpu_is_split_and_zero2_is_never_recommended_on_nvidia(tmp_path):
    CONFIGS["mistral-7b-fsdp"].save_pretrained(tmp_path)
    fitting = {option.name for option in plan_for(tmp_path, machine=L4S).options if option.fits}
    assert fitting == {"Full + FSDP", "LoRA + DDP", "LoRA + FSDP", "QLoRA + DDP", "QLoRA + FSDP"}
    assert plan_for(tmp_path, machine=L4S, method="lora").recommended.spec.strategy == "ddp"
    assert plan_for(tmp_path, machine=gpu_machine(22), method="full").recommended is None


def test_busy_and_unlike_gpus_are_left_out_unless_asked_for(tmp_path):
    CONFIGS["qwen2-0.5b-full"].save_pretrained(model := tmp_path / "model")
    free_gib = [("L4", 3), ("L4", 22), ("T4", 14), ("L4", 21)]
    gpus = [
        Gpu(name=name, uuid=f"GPU-{n}", total_bytes=24 * GIB, free_bytes=free * GIB)
        for n, (name, free) in enumerate(free_gib)
    ]
    machine = Machine(gpus=gpus, host=HOST)
    option = plan_for(model, machine=machine).recommended
    assert option.capacity_bytes == 21 * GIB
    assert (
        yaml.safe_load(plan_launch(RunFolder.at("run"), option.spec, machine).accelerate_yaml())["gpu_ids"]
        == "GPU-1,GPU-3"
    )
    assert plan_for(model, machine=machine, devices=3).recommended.capacity_bytes == 14 * GIB


@pytest.mark.parametrize(
    ("machine", "settings", "remedy"),
    [
        (T4S, {"devices": 4}, "devices=2"),
        (T4S, {"strategy": "single", "devices": 2}, "strategy=ddp"),
        (T4S, {"strategy": "ddp", "cpu_offload": True}, "strategy=fsdp"),
        (T4S, {"strategy": "fsdp", "quant__bits": 8}, "quant.bits=4"),
        (T4S, {"strategy": "fsdp", "optimizer": "paged_8bit"}, "optimizer=fused"),
        (T4S, {"strategy": "zero2", "optimizer": "fused"}, "optimizer=torch"),
        (gaudi_machine(1), {"precision": "fp16"}, "precision=bf16"),
        (gaudi_machine(1), {"optimizer": "8bit"}, "optimizer=fused"),
        (gaudi_machine(1), {"optimizer": "paged_8bit"}, "optimizer=fused"),
        (gaudi_machine(1), {"quant__bits": 8}, "quant.bits=4"),
        (gaudi_machine(8), {"strategy": "fsdp"}, "strategy=zero2"),
        (gaudi_machine(8), {"devices": 3}, "devices=8"),
    ],
)
def test_what_cannot_work_is_refused_at_planning_with_the_alternative(model, machine, settings, remedy):
    with pytest.raises(InputError, match=f"--set {remedy}"):
        plan_for(model, machine=machine, **settings)


def test_offloading_more_than_the_ram_holds_is_refused_with_the_numbers(tmp_path):
    CONFIGS["mistral-7b-fsdp"].save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"Offloading needs 68.9 GiB of RAM, and 30.0 GiB is free"):
        plan_for(tmp_path, machine=L4S, method="full", cpu_offload=True).require_recommended()


def test_a_missing_deepspeed_says_how_to_install_it(model, monkeypatch):
    spec = plan_for(model, machine=T4S, strategy="zero2").recommended.spec
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install deepspeed"):
        check_launchable(spec, T4S)


@pytest.mark.parametrize("machines", [1, 2])
@pytest.mark.parametrize(
    ("machine", "strategy", "launcher", "precision"),
    [
        (CPU_MACHINE, "single", "NO", "no"),
        (CPU_MACHINE, "ddp", "MULTI_GPU", "no"),
        (CPU_MACHINE, "fsdp", "FSDP", "no"),
        (T4S, "single", "NO", "fp16"),
        (T4S, "ddp", "MULTI_GPU", "fp16"),
        (L4S, "fsdp", "FSDP", "bf16"),
        (L4S, "zero2", "DEEPSPEED", None),
        (gaudi_machine(8), "single", "NO", "bf16"),
        (gaudi_machine(8), "ddp", "MULTI_HPU", "bf16"),
        (gaudi_machine(8), "zero2", "DEEPSPEED", None),
    ],
)
def test_accelerate_accepts_every_config(model, pairs, machine, strategy, launcher, precision, machines):
    machines = 1 if strategy == "single" else machines
    folder = plan_folder("run", model, pairs, machine, strategy=strategy, machines=machines)
    spec = folder.read_spec()
    for machine_rank in range(machines):
        config = load_config_from_file(str(folder.accelerate_file(machine_rank)))
        assert (config.distributed_type, config.machine_rank, config.num_processes) == (
            launcher,
            machine_rank,
            spec.world_size,
        )
        assert precision in (None, config.mixed_precision)
        command = plan_launch(folder, spec, machine).command(machine_rank)
        if strategy == "single":  # It starts without accelerate, and its config is for a launch by hand.
            assert "accelerate.commands.launch" not in command
            assert ("CUDA_VISIBLE_DEVICES=GPU-0" in command) == (machine.kind == "cuda")
            command = ["--config_file", str(folder.accelerate_file()), *command[command.index("-m") :]]
        parsed, *_ = _validate_launch_command(
            launch_command_parser().parse_args(command[command.index("--config_file") :])
        )
        assert (parsed.use_fsdp, parsed.use_deepspeed) == (strategy == "fsdp", strategy == "zero2")
        assert parsed.training_script_args == [str(folder.path), machine.kind]
    if strategy == "zero2":
        assert json.loads(folder.deepspeed_file.read_text())["bf16"]["enabled"]


def test_each_start_meets_on_a_port_that_is_free(model):
    spec = plan_for(model, strategy="ddp").recommended.spec
    with socket.create_server(("127.0.0.1", plan_launch(RunFolder.at("run"), spec, CPU_MACHINE).port)) as taken:
        assert plan_launch(RunFolder.at("run"), spec, CPU_MACHINE).port not in (0, taken.getsockname()[1])
