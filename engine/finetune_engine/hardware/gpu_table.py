"""The GPU table gives the speed of real GPUs, and machines to plan for before renting them."""

import re
from functools import cache

from pydantic import BaseModel

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import read_table
from finetune_engine.hardware.machine import Gpu, Host, Machine
from finetune_engine.util.units import GIB, MIB, format_bytes

_MAX_GPUS = 64


class GpuModel(BaseModel):
    """One entry of the GPU table."""

    match: str
    """This pattern is looked for in the name that a driver reports."""
    total: int
    free: int
    """The total memory, and the free memory of an idle GPU, are in MiB."""
    capability: tuple[int, int] | None = None
    """This is the CUDA compute capability. A Gaudi has none."""
    bandwidth: float
    """The memory bandwidth is in GB/s."""
    tflops: float
    """The peak rate is for dense 16-bit arithmetic."""
    link: float
    """A collective between such GPUs achieves this many GB/s."""


@cache
def gpu_models() -> dict[str, GpuModel]:
    """Return the GPU table, by the names that `--hardware` takes."""
    return {name: GpuModel.model_validate(entry) for name, entry in read_table("gpus.toml").items()}


@cache
def closest_gpu_model(name: str, total_bytes: int, has_bf16: bool) -> GpuModel:
    """Return the table's entry for a detected GPU.

    An unknown GPU is taken for a modest one of its generation, and a MIG slice for its share of the whole.
    """
    table = gpu_models()
    gpu_model = _table_entry(name) or table["A10G" if has_bf16 else "T4"]
    share = total_bytes / (gpu_model.total * MIB) if "MIG" in name else 1
    return gpu_model.model_copy(update={"tflops": gpu_model.tflops * share, "bandwidth": gpu_model.bandwidth * share})


def peak_flops(name: str, total_bytes: int) -> float | None:
    """Return a GPU's peak rate of dense 16-bit arithmetic, or None if the table does not have it."""
    if _table_entry(name) is None or "Laptop" in name:  # A laptop's GPU is a smaller chip than its namesake.
        return None
    return closest_gpu_model(name, total_bytes, has_bf16=True).tflops * 1e12


def _table_entry(name: str) -> GpuModel | None:
    table = gpu_models()
    return table.get(name) or next((entry for entry in table.values() if re.search(rf"\b{entry.match}\b", name)), None)


def machine_from_gpu_name(description: str) -> Machine:
    """Return the machine that a description such as `4xL4` or `H100` stands for."""
    parts = re.fullmatch(r"\s*(?:(\d{1,3})\s*[x×*])?(.*)", description, re.IGNORECASE | re.DOTALL)
    assert parts is not None
    count = int(parts[1] or 1)
    wanted = _normalised(parts[2]).removesuffix("40")
    name = next((name for name in gpu_models() if _normalised(name) == wanted), None)
    if name is None or not 1 <= count <= _MAX_GPUS:
        cause = f"'{description}' is not a count from 1 to {_MAX_GPUS} and a known GPU."
        raise InputError("Unknown hardware", cause, f"Write it like 4xL4. The GPUs are {', '.join(gpu_models())}.")
    gpu_model = gpu_models()[name]
    gpus = [_idle_gpu(name, gpu_model, index) for index in range(count)]
    ram = max(30 * GIB, count * gpu_model.total * MIB)
    host = Host(name="localhost", cores=4 * count, ram_total_bytes=ram, ram_free_bytes=ram, disk_free_bytes=2**42)
    notes = [f"This is {count}×{name} from the GPU table, with {format_bytes(ram)} of RAM and ample disk assumed."]
    return Machine(gpus=gpus, host=host, notes=notes, is_imagined=True)


def _idle_gpu(name: str, gpu_model: GpuModel, index: int) -> Gpu:
    total = gpu_model.total * MIB
    free = gpu_model.free * MIB
    if gpu_model.capability is None:
        return Gpu(kind="hpu", name=name, module_id=index, total_bytes=total, free_bytes=free)
    return Gpu(name=name, uuid=str(index), capability=gpu_model.capability, total_bytes=total, free_bytes=free)


def _normalised(name: str) -> str:
    return re.sub(r"nvidia|tesla|sxm\d?|gb|[\W_]", "", name.lower())
