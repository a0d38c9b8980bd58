"""Works out how a spec is launched on a machine: the checks, the config files, the command and the environment.

`control.start` uses this to start a supervisor, which runs the command.
"""

import importlib.util
import json
import shlex
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import ZERO2_BUCKET_ELEMENTS
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.hardware.installation import check_numpy_companions
from finetune_engine.plan.search.checks import settings_error


@dataclass(frozen=True)
class Launch:
    """Describes how one run's engine is started."""

    folder: RunFolder
    spec: Spec
    machine: Machine
    port: int
    """The port of the ranks' rendezvous."""

    def files(self) -> dict[Path, str]:
        """Return the text of each launch file. Each machine but the first is started by a script of its own."""
        files = {
            self.folder.accelerate_file(machine_rank): self.accelerate_yaml(machine_rank)
            for machine_rank in range(self.spec.machines)
        }
        if self.spec.strategy == "zero2":
            files[self.folder.deepspeed_file] = json.dumps(self._deepspeed_config(), indent=2) + "\n"
        for machine_rank in range(1, self.spec.machines):
            variables = [f"{name}={value}" for name, value in self.environment().items()]
            files[self.folder.launch_script(machine_rank)] = (
                f"exec {shlex.join(['env', *variables, *self.command(machine_rank)])}\n"
            )
        return files

    def write_files(self) -> None:
        for path, text in self.files().items():
            if not (path.exists() and path.read_text() == text):  # Another machine may be reading its own just now.
                path.write_text(text)

    def accelerate_yaml(self, machine_rank: int = 0) -> str:
        """Return the config for `accelerate launch`. It holds only keys that accelerate or the engine acts on."""
        spec = self.spec
        has_gpu = bool(self.machine.gpus)
        config: dict[str, object] = {"distributed_type": self._distributed_type(), "num_processes": spec.world_size}
        if spec.strategy == "fsdp":
            config["fsdp_config"] = self._fsdp_config()
        if has_gpu:
            config["gpu_ids"] = ",".join(self._gpu_ids(machine_rank))
        elif not spec.is_distributed:
            config["use_cpu"] = True
        if spec.strategy == "zero2":  # accelerate refuses `mixed_precision` beside a DeepSpeed file.
            deepspeed = {"deepspeed_config_file": str(self.folder.deepspeed_file)}
            if spec.machines > 1:  # The default launcher would start the other machines itself, over SSH.
                deepspeed["deepspeed_multinode_launcher"] = "standard"
            config["deepspeed_config"] = deepspeed
        else:
            config["mixed_precision"] = spec.precision if has_gpu and spec.precision in ("bf16", "fp16") else "no"
        if spec.is_distributed:
            config["main_process_port"] = self.port
        if spec.machines > 1:
            config["num_machines"] = spec.machines
            config["machine_rank"] = machine_rank
            config["main_process_ip"] = spec.main_address
            config["same_network"] = True
        return yaml.safe_dump(config, sort_keys=False, width=1000)

    def command(self, machine_rank: int = 0) -> list[str]:
        """Return the command that starts the engine, from this very environment whether or not that is on the PATH."""
        engine = ["-m", "finetune_engine.train", str(self.folder.path), self.machine.kind]
        if not self.spec.is_distributed:
            # One process needs no launcher, which would spend seconds importing torch only to select the GPU.
            variable = self.machine.backend.visible_devices_variable
            selection = ["env", f"{variable}={self._gpu_ids(0)[0]}"] if variable else []
            return [*selection, sys.executable, *engine]
        launcher = [sys.executable, "-m", "accelerate.commands.launch"]
        return [*launcher, "--config_file", str(self.folder.accelerate_file(machine_rank)), *engine]

    def environment(self) -> dict[str, str]:
        """Return the engine's environment variables. They are defaults, which the user's own override."""
        machine = self.machine
        threads = max(1, machine.host.cores // self.spec.devices)
        variables = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
        variables |= machine.backend.environment(self.spec.strategy, machine.capabilities, machine.torch_version)
        if self.spec.strategy == "zero2":
            variables["DS_ACCELERATOR"] = machine.backend.device_type
        return variables

    def _distributed_type(self) -> str:
        if self.spec.strategy == "fsdp":
            return "FSDP"
        if self.spec.strategy == "zero2":
            return "DEEPSPEED"
        return self.machine.backend.distributed_type if self.spec.is_distributed else "NO"

    def _gpu_ids(self, machine_rank: int) -> list[str]:
        if machine_rank:  # Another machine's GPUs cannot be seen from here.
            return [str(index) for index in range(self.spec.devices)]
        # By UUID, since CUDA and NVML may number the GPUs differently.
        return [gpu.uuid or str(gpu.module_id) for gpu in self.machine.using(self.spec.devices).gpus]

    def _fsdp_config(self) -> dict[str, object]:
        return {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_offload_params": self.spec.cpu_offload,
            "fsdp_cpu_ram_efficient_loading": True,
        }

    def _deepspeed_config(self) -> dict[str, object]:
        """Return DeepSpeed's config.

        The trainer marks the end of each step and sets the loss scale, so the batch sizes here are placeholders.
        """
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), ZERO2_BUCKET_ELEMENTS)
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": self.spec.max_grad_norm,
            "zero_optimization": {"stage": 2, **buckets},
            "fp16": {"enabled": self.spec.precision == "fp16", "loss_scale": 1},
            "bf16": {"enabled": self.spec.precision == "bf16", "check_grad_overflow": True},
            "data_types": {"grad_accum_dtype": "fp32"},
        }


def plan_launch(folder: RunFolder, spec: Spec, machine: Machine) -> Launch:
    """Return the launch of a run, on the spec's port or else on a free one."""
    return Launch(folder, spec, machine, spec.main_port or _free_port())


def start_commands(folder: RunFolder, spec: Spec) -> list[str]:
    """Return the shell command that starts the run on each machine."""
    others = [["sh", str(folder.launch_script(machine_rank))] for machine_rank in range(1, spec.machines)]
    return [shlex.join(command) for command in (["finetune-tui", "train", str(folder.path)], *others)]


def check_launchable(spec: Spec, machine: Machine) -> None:
    """Raise an error if the spec's keys conflict, or if this machine lacks a device or package that they need."""
    if error := settings_error(spec, machine):
        raise error
    spec.check_consistency()
    if problem := next((gpu.problem for gpu in machine.using(spec.devices).gpus if gpu.problem), None):
        next_step = f"{problem.next_step} Or train on the CPU, with CUDA_VISIBLE_DEVICES=''."
        raise InputError("torch cannot use the GPU", problem.cause, next_step)
    if spec.is_encoder and (outdated := check_numpy_companions()):
        raise outdated
    for name in spec.report_to:
        if not importlib.util.find_spec(name):
            raise InputError(f"{name} is not installed", "report_to names it.", f"Run `pip install {name}`.")
    if spec.strategy == "zero2" and not importlib.util.find_spec("deepspeed"):
        next_step = machine.backend.how_to_get_deepspeed
        raise InputError("DeepSpeed is not installed", "strategy=zero2 needs it.", next_step)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
