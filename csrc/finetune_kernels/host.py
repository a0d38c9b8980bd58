"""The kernel built for this CPU, with the system's C++ compiler."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path

import torch

from finetune_kernels.build import SOURCES, BuildError, cached
from finetune_kernels.table import CHUNK, Backend, CompiledBatch

# With no fused multiply-add, a SIMD body, its scalar tail and a GPU all round alike.
_OPTIONS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=off"]


def load_host(cache: Path) -> Backend:
    compiler = shlex.split(os.environ.get("CXX") or shutil.which("g++") or "c++")
    # Not -march=native: a home folder, and the cache in it, may move between machines.
    simd = ["-mavx2"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
    command = [*compiler, *_OPTIONS, *simd, f"-DCHUNK={CHUNK}"]
    library = ctypes.CDLL(str(cached(cache, "adamw.so", (command, platform.machine()), partial(_compile, command))))

    def launch(name: str, table: torch.Tensor, entries: int, operand: torch.Tensor, chunks: int) -> None:
        table_address, operand_address = ctypes.c_void_p(table.data_ptr()), ctypes.c_void_p(operand.data_ptr())
        getattr(library, name)(table_address, entries, operand_address, ctypes.c_int64(chunks), torch.get_num_threads())

    return partial(CompiledBatch, launch)


def _compile(command: list[str], target: Path) -> None:
    if not shutil.which(command[0]):
        raise BuildError("there is no C++ compiler")
    done = subprocess.run([*command, SOURCES / "adamw.cpp", "-o", target], capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[:300]}")
