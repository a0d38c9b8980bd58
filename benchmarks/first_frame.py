"""Seconds from starting the wizard in a pseudo-terminal until its menu is drawn."""

import os
import pty
import statistics
import subprocess
import sys
import time


def first_frame() -> float:
    ours, theirs = pty.openpty()
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "finetune_tui"], stdin=theirs, stdout=theirs, stderr=theirs) as wizard:
        drawn = b""
        while b"New run" not in drawn:
            drawn += os.read(ours, 65536)
        seconds = time.perf_counter() - began
        wizard.kill()
    os.close(ours)
    os.close(theirs)
    return seconds


if __name__ == "__main__":
    times = [first_frame() for _ in range(9)]
    print(f"First frame: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")
