"""The kernel built for a CUDA card with NVRTC, which comes with torch, so that users need no nvcc."""

import ctypes
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from finetune_kernels.build import SOURCES, BuildError, cached
from finetune_kernels.table import CHUNK, Backend, CompiledBatch

THREADS = 256
# With no fused multiply-add, the host build, which the tests run, rounds as this one does.
_OPTIONS = ["--std=c++17", "--fmad=false", f"-DCHUNK={CHUNK}", f"-DTHREADS={THREADS}", "--ptxas-options=-v"]
_ARGUMENT_TYPES = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)


def compile_cubin(architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """The machine code for an architecture such as "sm_80", and the compiler's log. This needs no GPU."""
    source, header = ((SOURCES / name).read_bytes() for name in ("adamw.cu", "adamw.h"))
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source, b"adamw.cu", 1, [header], [b"adamw.h"]))
    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}", *extra_options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode().strip("\0\n ")
        if status:
            raise BuildError(f"NVRTC failed: {log[:300]}")
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def load_cuda(device: torch.device, folder: Path) -> Backend:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    recipe = (_OPTIONS, architecture, _checked(nvrtc.nvrtcVersion()))
    cubin = cached(folder, "adamw.cubin", recipe, lambda path: path.write_bytes(compile_cubin(architecture)[0]))
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Makes torch's context the current one.
        (module,) = _checked(driver.cuModuleLoadData(cubin.read_bytes()))

    @cache
    def function(name: str) -> Any:
        return _checked(driver.cuModuleGetFunction(module, name.encode()))[0]

    def launch(name: str, table: torch.Tensor, entries: int, operand: torch.Tensor, chunks: int) -> None:
        arguments = ((table.data_ptr(), entries, operand.data_ptr()), _ARGUMENT_TYPES)
        with torch.cuda.device(table.device):
            stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
            _checked(driver.cuLaunchKernel(function(name), chunks, 1, 1, THREADS, 1, 1, 0, stream, arguments, 0))

    return partial(CompiledBatch, launch)


def _read(get_size: Any, get_content: Any, program: Any) -> bytes:
    content = bytearray(*_checked(get_size(program)))
    _checked(get_content(program, content))
    return bytes(content)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise BuildError(f"CUDA answered {returned[0].name}")
    return returned[1:]
