"""Intel Gaudi cards, through `hl-smi`, which unlike Intel's Python packages claims no card."""

import csv
import os
import re
import shutil
import subprocess

from finetune_engine.hardware.machine import Gpu
from finetune_engine.util.units import MIB

_QUERY = ["hl-smi", "-Q", "index,module_id,name,memory.total,memory.used", "-f", "csv"]
_GENERATIONS = {"HL-205": ("Gaudi", 32768), "HL-225": ("Gaudi 2", 98304), "HL-325": ("Gaudi 3", 131072)}
"""Each one's name, and its memory in MiB for when hl-smi reports none."""


def detect_gaudis() -> tuple[list[Gpu], list[str]]:
    """The cards that a process may use, by module id, and notes."""
    if not shutil.which(_QUERY[0]):
        return [], []
    try:
        printed = subprocess.run(_QUERY, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return [], ["hl-smi does not answer, so no Gaudi is used. Check the driver."]
    table = csv.DictReader(re.sub(r" \[\w+\]", "", printed).splitlines(), skipinitialspace=True)
    cards = sorted(filter(None, map(_describe, table)), key=lambda card: card.module_id or 0)
    if (visible := os.environ.get("HABANA_VISIBLE_MODULES")) is not None:
        cards = [card for module in visible.split(",") for card in cards if module.strip() == str(card.module_id)]
    return cards, []


def _describe(row: dict[str, str]) -> Gpu | None:
    def number(column: str) -> int | None:
        digits = re.match(r"\d+", row.get(column) or "")
        return int(digits[0]) if digits else None

    model, module_id = row.get("name") or "", number("module_id")
    generation, usual_mib = _GENERATIONS.get(model[:6], ("Gaudi", 0))
    total_mib = number("memory.total") or usual_mib
    if module_id is None or not total_mib:
        return None
    free_mib = total_mib - (number("memory.used") or 0)
    sizes = {"total_bytes": total_mib * MIB, "free_bytes": free_mib * MIB}
    return Gpu(kind="hpu", name=f"{generation} ({model})", module_id=module_id, **sizes)
