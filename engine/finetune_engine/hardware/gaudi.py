"""Intel Gaudis are detected through `hl-smi`, which unlike Intel's Python packages claims no device."""

import csv
import os
import re
import shutil
import subprocess

from finetune_engine.hardware.machine import Gpu
from finetune_engine.util.units import MIB

_QUERY = ["hl-smi", "-Q", "index,module_id,name,memory.total,memory.used", "-f", "csv"]
_GENERATIONS = {"HL-205": ("Gaudi", 32768), "HL-225": ("Gaudi 2", 98304), "HL-325": ("Gaudi 3", 131072)}
"""This gives each generation's name, and its memory in MiB for when hl-smi reports none."""


def detect_gaudis() -> tuple[list[Gpu], list[str]]:
    """Return the Gaudis that this process may use, in order of module id, and notes for the user."""
    if not shutil.which(_QUERY[0]):
        return [], []
    try:
        printed = subprocess.run(_QUERY, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return [], ["hl-smi does not answer, so no Gaudi is used. Check the driver."]
    table = csv.DictReader(re.sub(r" \[\w+\]", "", printed).splitlines(), skipinitialspace=True)
    gaudis = sorted(filter(None, map(_describe, table)), key=lambda gaudi: gaudi.module_id or 0)
    if (visible := os.environ.get("HABANA_VISIBLE_MODULES")) is not None:
        gaudis = [gaudi for module in visible.split(",") for gaudi in gaudis if module.strip() == str(gaudi.module_id)]
    return gaudis, []


def _describe(row: dict[str, str]) -> Gpu | None:
    """Return the Gaudi in a row of hl-smi's table, or None if the row has no module id or memory size."""

    def integer_in(column: str) -> int | None:
        digits = re.match(r"\d+", row.get(column) or "")
        return int(digits[0]) if digits else None

    model = row.get("name") or ""
    module_id = integer_in("module_id")
    generation, usual_mib = _GENERATIONS.get(model[:6], ("Gaudi", 0))
    total_mib = integer_in("memory.total") or usual_mib
    if module_id is None or not total_mib:
        return None
    free_mib = total_mib - (integer_in("memory.used") or 0)
    name = f"{generation} ({model})"
    return Gpu(kind="hpu", name=name, module_id=module_id, total_bytes=total_mib * MIB, free_bytes=free_mib * MIB)
