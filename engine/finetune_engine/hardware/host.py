"""RAM, cores and disk, within the limits of this process's control groups."""

import math
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from finetune_engine.hardware.machine import Host
from finetune_engine.util.locations import free_bytes, model_cache_dir, nearest_existing

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def detect_host(run_folder: Path = Path()) -> Host:
    total, free = ram()
    disks = [nearest_existing(path).stat().st_dev for path in (run_folder, model_cache_dir())]
    return Host(
        name=socket.gethostname(),
        cores=_cores(),
        ram_total_bytes=total,
        ram_free_bytes=free,
        disk_free_bytes=free_bytes(run_folder),
        cache_free_bytes=None if disks[0] == disks[1] else free_bytes(model_cache_dir()),
    )


def ram() -> tuple[int, int]:
    """Total and available bytes."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for group in _groups("memory"):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes") or [0]
            # Cached files count against the limit, and are given up on demand.
            stats = _text(group / "memory.stat")
            cached = re.findall(r"(?m)^total_(?:in)?active_file (\d+)", stats) or re.findall(
                r"(?m)^(?:in)?active_file (\d+)", stats
            )
            total, free = min(total, limit[0]), min(free, limit[0] - used[0] + sum(map(int, cached)))
    return total, max(0, min(total, free))


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        share = (
            _numbers(group / "cpu.max") + _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(share) == 2:  # With no quota, only the period is a number.
            cores = min(cores, math.ceil(share[0] / share[1]))
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, in either version of the hierarchy."""
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)$", _text(MEMBERSHIP)):
        if not controllers or controller in controllers.split(","):
            root = GROUPS / controller if controllers else GROUPS
            yield from (root / part for part in (Path(path), *Path(path).parents))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
