"""Reads the installed torch's version file, without importing torch, to tell its features and the GPUs it supports.

`torch.cuda.is_available()` is no help here, since it is true even for a GPU that the build has no kernels for.
"""

import importlib.util
import re
from pathlib import Path

from finetune_engine.hardware.machine import Gpu, Problem, TorchVersion


def installed_torch_version() -> TorchVersion | None:
    return _read_version("__version__")


def supports_fp32_grad_accumulation(version: TorchVersion | None) -> bool:
    """Return whether torch can keep fp32 gradients for bf16 weights. An unknown version is taken to be recent."""
    return version is None or version >= (2, 10)  # This release added `Tensor.grad_dtype`.


def supports_selective_recomputation(version: TorchVersion | None) -> bool:
    """Return whether selective recomputation saves memory on this torch. An unknown version is taken to be recent."""
    return version is None or version >= (2, 10)  # This release added `SavedTensor.data`, which it needs.


def torch_cuda_version() -> tuple[int, int] | None:
    return _read_version("cuda")


def _read_version(name: str) -> tuple[int, int] | None:
    """Return the major and minor number of a variable in torch/version.py, without importing torch."""
    found = importlib.util.find_spec("torch")
    path = Path(found.origin).with_name("version.py") if found and found.origin else None
    text = path.read_text() if path and path.is_file() else ""
    version = re.search(rf"(?m)^{name}\b[^=]*= *['\"](\d+)\.(\d+)", text)
    return (int(version[1]), int(version[2])) if version else None


def find_gpu_incompatibility(gpu: Gpu, driver: int | None) -> Problem | None:
    """Return why the installed torch cannot use the GPU, if it cannot.

    `driver` is the newest CUDA that the driver runs, as NVML gives it: 12080 for 12.8.
    """
    cuda = torch_cuda_version()
    capability = gpu.capability or (8, 0)
    if cuda is None:
        return Problem(cause="The installed torch is built without CUDA.", next_step="Install a CUDA build of torch.")
    build = f"The installed torch is built for CUDA {cuda[0]}.{cuda[1]}"
    if driver and driver // 1000 < cuda[0]:
        next_step = f"Update the driver, or install a CUDA {driver // 1000} build of torch."
        return Problem(cause=f"{build}, which is too new for the driver.", next_step=next_step)
    if capability < _oldest_supported_capability(cuda):
        return Problem(cause=f"{build}, which has dropped {gpu.name}.", next_step="Install its CUDA 12.6 build.")
    if capability >= (10, 0) and cuda < (12, 8):
        return Problem(
            cause=f"{build}, which predates {gpu.name}.", next_step="Install a build for CUDA 12.8 or later."
        )
    return None


def _oldest_supported_capability(cuda: tuple[int, int]) -> tuple[int, int]:
    """Return the oldest compute capability that torch's build for this CUDA version has kernels for."""
    if cuda >= (12, 9):
        return 7, 5
    return (7, 0) if cuda >= (12, 8) else (5, 0)
