"""RAM, cores and disk."""

import os
import socket

import psutil

from finetune_engine.hardware.box import Host


def detect_host() -> Host:
    memory = psutil.virtual_memory()
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return Host(
        name=socket.gethostname(),
        cores=cores,
        ram_total_bytes=memory.total,
        ram_free_bytes=memory.available,
        disk_free_bytes=psutil.disk_usage(".").free,
    )
