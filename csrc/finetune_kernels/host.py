"""Compiles the kernel for this CPU with the system's C++ compiler, and calls it through ctypes."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path

import torch

from finetune_kernels.build import SOURCE_DIR, BuildError, cached_build
from finetune_kernels.table import CHUNK_SIZE, Backend, CompiledTensorGroup

# With no fused multiply-add, a SIMD body, its scalar tail and a GPU all round alike.
_OPTIONS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=off"]


def load_host(cache_dir: Path) -> Backend:
    """Return the CPU backend, after compiling it unless it is in the cache."""
    compiler = shlex.split(os.environ.get("CXX") or shutil.which("g++") or "c++")
    # Not -march=native: a home folder, and the cache in it, may move between machines.
    simd = ["-mavx2"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    command = [*compiler, *_OPTIONS, *simd, f"-DCHUNK_SIZE={CHUNK_SIZE}"]
    library_file = cached_build(cache_dir, "adamw.so", (command, platform.machine()), partial(_compile, command))
    library = ctypes.CDLL(str(library_file))

    def launch(name: str, table: torch.Tensor, num_entries: int, operand: torch.Tensor, num_chunks: int) -> None:
        getattr(library, name)(
            ctypes.c_void_p(table.data_ptr()),
            num_entries,
            ctypes.c_void_p(operand.data_ptr()),
            ctypes.c_int64(num_chunks),
            torch.get_num_threads(),
        )

    return partial(CompiledTensorGroup, launch)


def _compile(command: list[str], target: Path) -> None:
    if not shutil.which(command[0]):
        raise BuildError("there is no C++ compiler")
    source = SOURCE_DIR / "adamw.cpp"
    result = subprocess.run([*command, source, "-o", target], capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"{command[0]} failed: {result.stderr.strip()[:300]}")
