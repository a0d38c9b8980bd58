"""NVIDIA GPUs are detected through NVML, the library behind `nvidia-smi`."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import psutil
import pynvml

from finetune_engine.hardware.host import ram
from finetune_engine.hardware.machine import Gpu, GpuUser, Problem
from finetune_engine.hardware.torch_build import find_gpu_incompatibility

_Result = TypeVar("_Result")

_MEND_THE_DRIVER = "Check `nvidia-smi`. After a driver update, a reboot mends it."


class DetectedGpus(NamedTuple):
    """The GPUs that CUDA may use, in its order, and what the user should know about them."""

    gpus: list[Gpu]
    notes: list[str]
    problems: list[Problem]


def detect_gpus() -> DetectedGpus:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return DetectedGpus([], [], [])
    except pynvml.NVMLError_DriverNotLoaded:
        return DetectedGpus([], ["NVIDIA's libraries are installed, but no driver is loaded, so no GPU is used."], [])
    except pynvml.NVMLError as error:
        cause = f"The NVIDIA driver does not answer ({error}), so no GPU is used."
        return DetectedGpus([], [], [Problem(cause=cause, next_step=_MEND_THE_DRIVER)])
    installed: list[list[Gpu]] = []  # Each physical GPU has one entry, or one for each of its MIG slices.
    problems: list[Problem] = []
    try:
        driver = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        for index in range(_optional(pynvml.nvmlDeviceGetCount) or 0):
            try:
                installed.append(_gpu_or_its_mig_slices(pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                installed.append([])
                problems.append(Problem(cause=f"GPU {index} does not answer ({error}).", next_step=_MEND_THE_DRIVER))
    finally:
        pynvml.nvmlShutdown()
    visible = _visible(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))
    visible = [gpu.model_copy(update={"problem": find_gpu_incompatibility(gpu, driver)}) for gpu in visible]
    problems += dict.fromkeys(gpu.problem for gpu in visible if gpu.problem)
    if slices := [gpu for gpu in visible if "MIG" in gpu.name]:
        return DetectedGpus(slices[:1], ["Slices of a MIG GPU cannot work together, so one is used."], problems)
    notes = [f"{gpu.name} shares the host's RAM." for gpu in visible if gpu.is_unified]
    if hidden := sum(map(bool, installed)) - len(visible):
        notes.append(f"CUDA_VISIBLE_DEVICES hides {hidden} of {len(installed)} GPUs.")
    if len({gpu.name for gpu in visible}) > 1:
        notes.append("The GPUs differ. A run takes only those of one model, unless `devices` asks for more.")
    return DetectedGpus(visible, notes, problems)


def read_sensors(uuid: str) -> dict[str, float | None]:
    """Return a GPU's utilisation, temperature and power. A MIG slice, or a GPU under WSL, may give None for any."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
            milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
            get_temperature = getattr(pynvml, "nvmlDeviceGetTemperatureV", pynvml.nvmlDeviceGetTemperature)
            return {
                "utilisation": rates.gpu / 100 if rates else None,
                "celsius": _optional(get_temperature, handle, 0)
                or _optional(pynvml.nvmlDeviceGetTemperature, handle, 0),
                "watts": milliwatts and milliwatts / 1000,
            }
        finally:
            pynvml.nvmlShutdown()
    return {}


def _optional(query: Callable[..., _Result], *arguments: object) -> _Result | None:
    """Return the result of an NVML query, or None if the GPU or its driver cannot answer it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _gpu_or_its_mig_slices(device: object) -> list[Gpu]:
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(device)
    if (_optional(pynvml.nvmlDeviceGetMigMode, device) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [_describe(device, capability)]
    indices = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device))
    slices = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, device, index) for index in indices)
    return [_describe(handle, capability) for handle in slices if handle is not None]


def _describe(handle: object, capability: tuple[int, int]) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total = memory.total
        free = memory.free
        is_unified = False
    except pynvml.NVMLError_NotSupported:
        total, free = ram()
        is_unified = True
    running = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return Gpu(
        name=os.fsdecode(pynvml.nvmlDeviceGetName(handle)),
        uuid=os.fsdecode(pynvml.nvmlDeviceGetUUID(handle)),
        capability=capability,
        total_bytes=total,
        free_bytes=free,
        is_unified=is_unified,
        users=[GpuUser(pid=user.pid, name=_process_name(user.pid), used_bytes=user.usedGpuMemory) for user in running],
    )


def _process_name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:  # The process is in another container.
        return "a process"


def _visible(installed: list[list[Gpu]], setting: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores: a bad entry ends the list, and a repeated one empties it."""
    if setting is None:
        return [gpu for slices in installed for gpu in slices[:1]]
    visible: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.isdecimal():
            matches = installed[int(entry)][:1] if int(entry) < len(installed) else []
        else:
            matches = [gpu for slices in installed for gpu in slices if entry and (gpu.uuid or "").startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible.append(matches[0])
    return visible
