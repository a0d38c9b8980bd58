"""Finds and runs llama.cpp's own programs: its quantiser, its converter and its server."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.export import Quantisation
from finetune_engine.util.locations import expand_home
from finetune_engine.util.progress import Progress

CONVERTER = "convert_hf_to_gguf.py"
CLONE_COMMAND = "git clone --depth 1 https://github.com/ggml-org/llama.cpp ~/llama.cpp"

_BUILD_COMMAND = (
    f"{CLONE_COMMAND} && cmake -S ~/llama.cpp -B ~/llama.cpp/build"
    " && cmake --build ~/llama.cpp/build -j 4 --target llama-quantize llama-server"
)
_POLL_SECONDS = 0.1
_LOG_TAIL_BYTES = 4000
_TENSOR_COUNTER = re.compile(r"\[ *(\d+)/ *(\d+)\]")


def find(name: str) -> Path | None:
    """Return a program on the PATH, or in a checkout of llama.cpp: LLAMA_CPP_DIR, ./llama.cpp or ~/llama.cpp."""
    checkouts = [expand_home(path) for path in (os.environ.get("LLAMA_CPP_DIR"), "llama.cpp", "~/llama.cpp") if path]
    folders = [
        *map(Path, os.get_exec_path()),
        *(path / part for path in checkouts for part in ("", "bin", "build/bin")),
    ]
    return next((folder.absolute() / name for folder in folders if os.path.isfile(folder / name)), None)  # noqa: PTH113


def how_to_install() -> str:
    """Return the one command that installs llama.cpp's programs on this machine, where `find` will see them."""
    if conda := next(filter(shutil.which, ("conda", "mamba", "micromamba")), None):
        return f"Run `{conda} create --yes --prefix ~/llama.cpp --channel conda-forge llama.cpp`."
    return f"Run `{'brew install llama.cpp' if shutil.which('brew') else _BUILD_COMMAND}`."


@dataclass(frozen=True)
class RunningProgram:
    name: str
    process: "subprocess.Popen[bytes]"
    log: IO[bytes]

    def log_tail(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES)).decode(errors="replace")

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(self._cause_of_exit())

    def wait(self, activity: str, progress: Progress, next_step: str) -> None:
        """Report progress until the program ends, and raise an error if it has failed."""
        while self.process.poll() is None:
            counters = _TENSOR_COUNTER.findall(self.log_tail())
            progress(activity, int(counters[-1][0]) / int(counters[-1][1]) if counters else None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_POLL_SECONDS)
        if self.process.returncode:
            raise FinetuneError(f"{self.name} failed", self._cause_of_exit(), next_step)

    def _cause_of_exit(self) -> str:
        lines = self.log_tail().strip().splitlines() or [""]
        # A Python traceback indents the code that it quotes, which is not the message.
        errors = (line for line in lines if re.search(r"error\b|failed", line, re.IGNORECASE) and line[0] != " ")
        first_error = next(errors, lines[-1])
        return f"It exited with status {self.process.returncode}. {first_error.strip()[:300]}"


@contextlib.contextmanager
def running(command: Sequence[str | Path], name: str = "") -> Iterator[RunningProgram]:
    """Start a program, and kill it when the block ends, however it ends."""
    # The converter imports the modules beside it, which our own processes' PYTHONSAFEPATH would hide.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONSAFEPATH"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            yield RunningProgram(name or Path(command[0]).name, process, log)
        finally:
            process.kill()


def quantise(quantiser: Path, source: Path, target: Path, quantisation: Quantisation, progress: Progress) -> None:
    with running([quantiser, source, target, quantisation.upper()]) as program:
        next_step = "Check the free disk space and update llama.cpp, or choose the quantisation q8_0."
        program.wait(f"Quantising to {quantisation}", progress, next_step)


def convert(converter: Path, merged: Path, target: Path, quantisation: Quantisation, progress: Progress) -> None:
    """Run the converter in the environment of its checkout, if that has a .venv, and otherwise in ours."""
    python = next(filter(Path.exists, [converter.parent / ".venv/bin/python"]), Path(sys.executable))
    with running([python, converter, merged, "--outfile", target, "--outtype", quantisation], CONVERTER) as program:
        folder = shlex.quote(str(converter.parent))
        next_step = (
            "Update llama.cpp. If a package is missing, run "
            f"`cd {folder} && python -m venv .venv && .venv/bin/pip install -r requirements.txt`."
        )
        program.wait("Converting with llama.cpp", progress, next_step)
