"""Tests of compiling the kernel, and of the fallback to PyTorch where that fails."""

import re

import pytest
import torch

from finetune_kernels import backends
from finetune_kernels.cuda import compile_cubin
from finetune_kernels.portable import PortableTensorGroup
from finetune_kernels.table import LAYOUTS

CPU = torch.device("cpu")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90"])
def test_every_kernel_compiles_to_few_registers_without_spills(architecture):
    cubin, log = compile_cubin(architecture, "--no-cache")
    frames = re.findall(
        r"for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log
    )
    names = [f"update_{layout.name}" for layout in LAYOUTS] + ["sum_squares_f32", "sum_squares_bf16"]
    assert sorted(frames) == sorted((name, "0", "0", "0") for name in names)
    # The 8-byte layout has the most arithmetic to hide. Four blocks of 256 threads must fit 65,536 registers.
    assert int(re.search(r"for update_bf16_bf16_bf16\n.*\n.*Used (\d+) registers", log)[1]) <= 64
    assert cubin.startswith(b"\x7fELF")


def test_the_build_is_cached(tmp_path):
    assert backends.choose_backend(CPU, tmp_path).notice is None
    (built,) = tmp_path.iterdir()
    made = built.stat().st_mtime_ns
    assert backends.choose_backend.__wrapped__(CPU, tmp_path).notice is None
    assert [path.stat().st_mtime_ns for path in tmp_path.iterdir()] == [made]


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-compiler", "no C++ compiler"),
        ("false", "false failed"),
        ("g++ -D__builtin_sqrtf=__builtin_fabsf", "differ from torch's"),
    ],
)
def test_pytorch_takes_over_with_a_notice_when_the_build_is_absent_or_wrong(tmp_path, monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    backend, notice = backends.choose_backend(CPU, tmp_path)
    assert backend is PortableTensorGroup
    assert message in notice
