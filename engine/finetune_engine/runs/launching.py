"""What a launch needs from this machine: a port, its files, and the optional packages."""

import importlib.util
import shlex
import socket

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.plan.placement import refusal
from finetune_engine.runs.launch import Launch


def plan_launch(folder: RunFolder, spec: Spec, machine: Machine) -> Launch:
    return Launch(folder, spec, machine, spec.main_port or _free_port())


def write_launch_files(launch: Launch) -> None:
    for path, text in launch.files().items():
        if not (path.exists() and path.read_text() == text):  # Another machine may be reading its own just now.
            path.write_text(text)


def start_commands(folder: RunFolder, spec: Spec) -> list[str]:
    """What to run on each machine."""
    others = [["sh", str(folder.launch_script(machine_rank))] for machine_rank in range(1, spec.machines)]
    return [shlex.join(command) for command in (["finetune-tui", "train", str(folder.path)], *others)]


def check_launchable(spec: Spec, machine: Machine) -> None:
    if refused := refusal(spec, machine):
        raise refused
    if problem := next((gpu.problem for gpu in machine.using(spec.devices).gpus if gpu.problem), None):
        next_step = f"{problem.next_step} Or train on the CPU, with CUDA_VISIBLE_DEVICES=''."
        raise InputError("torch cannot use the GPU", problem.cause, next_step)
    if spec.machines > 1 and not (spec.main_address and spec.main_port):
        cause = "Several machines need main_address and main_port."
        raise InputError("The machines have nowhere to meet", cause, "Set both to the first machine's.")
    for name in spec.report_to:
        if not importlib.util.find_spec(name):
            raise InputError(f"{name} is not installed", "report_to names it.", f"Run `pip install {name}`.")
    if spec.strategy == "zero2" and not importlib.util.find_spec("deepspeed"):
        fork = "Install Intel's fork, HabanaAI/DeepSpeed, at the tag of your Gaudi release."
        next_step = fork if machine.kind == "hpu" else "Run `pip install deepspeed`, or use --set strategy=fsdp."
        raise InputError("DeepSpeed is not installed", "strategy=zero2 needs it.", next_step)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
