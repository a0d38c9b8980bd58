"""The configs, commands and environment that follow from a spec."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import ZERO2_BUCKET_ELEMENTS
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine

_VISIBLE_DEVICES_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "hpu": "HABANA_VISIBLE_MODULES"}
_MALLOC = ("hugetlb=1", "mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
"""Freed tensors are reused, where glibc would give their pages back and fault them in again on every pass. Its caches
of small blocks are off, since each block in them keeps two large free ones from merging."""
_MALLOC_UNDER_FSDP = ("hugetlb=1", f"mmap_threshold={2**18}")
"""In a heap, each gathered layer would leave a hole behind, until every rank held the room for a whole model."""


@dataclass(frozen=True)
class Launch:
    folder: RunFolder
    spec: Spec
    machine: Machine
    port: int
    """Where the ranks meet."""

    def files(self) -> dict[Path, str]:
        """Machine 0 is started by `finetune-tui train`, and each of the others by its script."""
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

    def accelerate_yaml(self, machine_rank: int = 0) -> str:
        spec, kind = self.spec, self.machine.using(self.spec.devices).kind
        # On a CPU too: MULTI_CPU needs MPI, and without it silently starts one process.
        replicated = "MULTI_HPU" if kind == "hpu" else "MULTI_GPU"
        launcher = {"fsdp": "FSDP", "zero2": "DEEPSPEED"}.get(
            spec.strategy, replicated if spec.is_distributed else "NO"
        )
        config: dict[str, Any] = {"distributed_type": launcher, "num_processes": spec.world_size}
        if spec.strategy == "fsdp":
            config["fsdp_config"] = self._fsdp_config()
        config |= {
            "compute_environment": "LOCAL_MACHINE",
            "num_machines": spec.machines,
            "machine_rank": machine_rank,
            "use_cpu": kind == "cpu" and not spec.is_distributed,
        }
        if spec.strategy != "zero2":  # accelerate refuses it beside a DeepSpeed file.
            config["mixed_precision"] = spec.precision if kind != "cpu" and spec.precision in ("bf16", "fp16") else "no"
        if kind != "cpu":
            config["gpu_ids"] = ",".join(self._card_ids(machine_rank))
        if spec.is_distributed:
            config["main_process_port"] = self.port
        if spec.machines > 1:
            config |= {"main_process_ip": spec.main_address, "rdzv_backend": "static", "same_network": True}
        if spec.strategy == "zero2":
            config["deepspeed_config"] = {
                "deepspeed_config_file": str(self.folder.deepspeed_file),
                "deepspeed_multinode_launcher": "standard",
                "zero3_init_flag": False,
            }
        return yaml.safe_dump(config, sort_keys=False, width=1000)

    def command(self, machine_rank: int = 0) -> list[str]:
        """Return the command that starts the engine, from this very environment whether or not that is on the PATH."""
        engine = ["-m", "finetune_engine.train", str(self.folder.path), self.machine.kind]
        if not self.spec.is_distributed:
            # One process needs no launcher, which would spend seconds importing torch only to select the GPU.
            variable = _VISIBLE_DEVICES_VARIABLES.get(self.machine.kind)
            selection = ["env", f"{variable}={self._card_ids(0)[0]}"] if variable else []
            return [*selection, sys.executable, *engine]
        launcher = [sys.executable, "-m", "accelerate.commands.launch"]
        return [*launcher, "--config_file", str(self.folder.accelerate_file(machine_rank)), *engine]

    def environment(self) -> dict[str, str]:
        """Defaults, which the user's own environment overrides."""
        threads = max(1, self.machine.host.cores // self.spec.devices)
        variables = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
        if self.machine.kind == "cpu":
            settings = _MALLOC_UNDER_FSDP if self.spec.strategy == "fsdp" else _MALLOC
            variables["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{setting}" for setting in settings)
        if (
            self.machine.capabilities.has_expandable_segments
        ):  # Micro-batches differ in size, which fragments fixed ones.
            is_old_torch = self.machine.torch_version is not None and self.machine.torch_version < (2, 10)
            variables["PYTORCH_CUDA_ALLOC_CONF" if is_old_torch else "PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        if self.machine.kind == "hpu":
            # accelerate and transformers take an unset mode for the lazy one, which this loop does not drive.
            variables |= {"PT_HPU_LAZY_MODE": "0", "PT_ENABLE_INT64_SUPPORT": "1"}
        if self.spec.strategy == "zero2":
            variables["DS_ACCELERATOR"] = self.machine.kind
        return variables

    def _card_ids(self, machine_rank: int) -> list[str]:
        if machine_rank:  # Its cards cannot be seen from here.
            return [str(number) for number in range(self.spec.devices)]
        # By UUID, since CUDA and NVML may number the cards differently.
        return [gpu.uuid or str(gpu.module_id) for gpu in self.machine.using(self.spec.devices).gpus]

    def _fsdp_config(self) -> dict[str, Any]:
        return {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_offload_params": self.spec.cpu_offload,
            "fsdp_cpu_ram_efficient_loading": True,
        }

    def _deepspeed_config(self) -> dict[str, Any]:
        """The loop marks the end of each step and sets the loss scale, so the batch sizes here are placeholders."""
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
