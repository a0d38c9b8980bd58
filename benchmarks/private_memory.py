"""Measures the memory of a process that is not mapped from files, and that the kernel therefore cannot drop."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil


def peak_private_bytes(command: psutil.Popen, processes: Callable[[], list[psutil.Process]]) -> int:
    """Wait for a command to end, and return the peak of the summed private memory of `processes`."""
    peak = 0
    while command.poll() is None:
        with contextlib.suppress(OSError, psutil.Error):
            statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes()]
            kibibytes = [int(size) for status in statuses for size in re.findall(r"RssAnon:\s+(\d+)", status)]
            peak = max(peak, 1024 * sum(kibibytes))
        time.sleep(0.02)
    return peak
