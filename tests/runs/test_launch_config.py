"""Every planned run gets a launch command, and configs that accelerate accepts."""

import json
import socket

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.launch import check_launchable, plan_launch
from support.helpers import CPU_MACHINE, gaudi_machine, plan_folder, plan_for
from support.planning import L4S, T4S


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
