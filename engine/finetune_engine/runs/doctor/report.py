"""Writes the full check's report, as a text that is safe to paste into a bug report."""

import contextlib
import os
import platform
import textwrap
from collections.abc import Iterator, Mapping
from importlib import metadata

import pynvml
from pydantic import BaseModel

from finetune_engine.hardware import Machine
from finetune_engine.runs.doctor.privacy import anonymise
from finetune_engine.runs.doctor.quick import Finding
from finetune_engine.util.locations import state_dir
from finetune_engine.util.units import format_bytes, plural

_PACKAGES = (
    *("finetune-tui", "torch", "torchvision", "torchao", "triton", "transformers", "tokenizers", "accelerate", "peft"),
    *("bitsandbytes", "deepspeed", "datasets", "huggingface-hub", "safetensors", "numpy", "habana-torch-plugin"),
)
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES", "NCCL_P2P_DISABLE", "PYTORCH_ALLOC_CONF")
_LOG_LINES = 40
_LINE_CHARACTERS = 300
_LAUNCHER_FRAME = "accelerate/commands/launch.py"
_TRACEBACK = "Traceback (most recent call last)"


class CheckResult(BaseModel):
    """Holds the full check's findings and its report."""

    findings: list[Finding]
    report: str
    report_file: str | None
    """Where the report was written. It is None if it could not be."""

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "problem"]

    @property
    def verdict(self) -> str:
        if self.problems:
            return f"The check found {plural(len(self.problems), 'problem')}."
        return "The check found no problem: this machine can train."

    @property
    def report_location(self) -> str:
        """Return a sentence that says where the report is."""
        if self.report_file is None:
            return "The report could not be written to a file."
        return f"A report to paste into a bug report is in {self.report_file}"


def write_report(machine: Machine, findings: list[Finding], logs: Mapping[str, str]) -> CheckResult:
    """Write the report over the last one, and return the result. `logs` are those of the failed steps."""
    report = "\n".join(_report_lines(machine, findings, logs)) + "\n"
    file = state_dir().absolute() / "doctor-report.txt"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(report, encoding="utf-8")
    except OSError:
        return CheckResult(findings=findings, report=report, report_file=None)
    return CheckResult(findings=findings, report=report, report_file=str(file))


def _report_lines(machine: Machine, findings: list[Finding], logs: Mapping[str, str]) -> Iterator[str]:
    problems = sum(finding.status == "problem" for finding in findings)
    yield f"finetune-tui doctor --full: {plural(problems, 'problem')}"
    yield from ("", "Machine")
    yield from (f"  {line}" for line in _machine_lines(machine))
    yield from ("", "Versions", f"  Python {platform.python_version()}")
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"  {name} {metadata.version(name)}"
    yield from ("", "Findings")
    for finding in findings:
        yield f"  {finding.status:<8} {finding.subject}: {anonymise(finding.detail)}"
    for subject, log in logs.items():
        if log.strip():
            yield from ("", f"End of the log of: {subject}", textwrap.indent(_relevant_end(log), "  "))


def _machine_lines(machine: Machine) -> Iterator[str]:
    yield f"{platform.system()} {platform.machine()}, kernel {platform.release().partition('-')[0]}"
    if machine.is_wsl:
        yield "WSL"
    if machine.platform:
        yield machine.platform.name
    yield f"{plural(machine.host.cores, 'core')}, {format_bytes(machine.host.ram_total_bytes)} of RAM"
    for index, gpu in enumerate(machine.gpus):
        capability = f", compute capability {gpu.capability[0]}.{gpu.capability[1]}" if gpu.capability else ""
        yield f"GPU {index}: {gpu.name}, {format_bytes(gpu.total_bytes)}{capability}"
    if not machine.gpus:
        yield "No GPU"
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        yield f"NVIDIA driver {pynvml.nvmlSystemGetDriverVersion()}"
        pynvml.nvmlShutdown()
    yield from (anonymise(f"{name}={os.environ[name]}") for name in _VARIABLES if name in os.environ)


def _relevant_end(log: str) -> str:
    """Return the last lines before the launcher's own traceback, which says only that the engine has failed."""
    launcher_traceback = log.rfind(_TRACEBACK, 0, max(0, log.find(_LAUNCHER_FRAME)))
    if launcher_traceback > 0 and _TRACEBACK in log[:launcher_traceback]:
        log = log[:launcher_traceback]
    # Lines are cut last, since half a secret would no longer be recognised.
    lines = anonymise(log).strip().splitlines()[-_LOG_LINES:]
    return "\n".join(line[:_LINE_CHARACTERS] for line in lines)
