"""The card table: boxes to plan for before renting them, and the speed of real cards."""

import re
from functools import cache

from pydantic import BaseModel

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.presets import read_table
from finetune_engine.hardware.machine import Gpu, Host, Machine
from finetune_engine.util.units import GIB, MIB, format_bytes

_MOST_CARDS = 64


class Card(BaseModel):
    match: str
    total: int
    free: int
    capability: tuple[int, int] | None = None
    bandwidth: float
    tflops: float
    link: float


@cache
def cards() -> dict[str, Card]:
    return {name: Card.model_validate(entry) for name, entry in read_table("cards.toml").items()}


@cache
def closest_gpu_model(name: str, total_bytes: int, has_bf16: bool) -> Card:
    """An unknown card is taken for a modest one of its generation, and a MIG slice for its share of the whole."""
    found = next((card for card in cards().values() if re.search(rf"\b{card.match}\b", name)), None)
    card = cards().get(name) or found or cards()["A10G" if has_bf16 else "T4"]
    share = total_bytes / (card.total * MIB) if "MIG" in name else 1
    return card.model_copy(update={"tflops": card.tflops * share, "bandwidth": card.bandwidth * share})


def machine_from_gpu_name(description: str) -> Machine:
    """The box that `4xL4` or `H100` stands for."""
    parts = re.fullmatch(r"\s*(?:(\d{1,3})\s*[x×*])?(.*)", description, re.IGNORECASE | re.DOTALL)
    assert parts is not None
    count, wanted = int(parts[1] or 1), _plain(parts[2]).removesuffix("40")
    name = next((name for name in cards() if _plain(name) == wanted), None)
    if name is None or not 1 <= count <= _MOST_CARDS:
        cause = f"'{description}' is not a count from 1 to {_MOST_CARDS} and a known card."
        raise InputError("Unknown hardware", cause, f"Write it like 4xL4. The cards are {', '.join(cards())}.")
    card = cards()[name]
    sizes = {"total_bytes": card.total * MIB, "free_bytes": card.free * MIB}
    gpus = [
        Gpu(name=name, uuid=str(n), capability=card.capability, **sizes)
        if card.capability
        else Gpu(kind="hpu", name=name, module_id=n, **sizes)
        for n in range(count)
    ]
    ram = max(30 * GIB, count * card.total * MIB)
    host = Host(name="localhost", cores=4 * count, ram_total_bytes=ram, ram_free_bytes=ram, disk_free_bytes=2**42)
    notes = [f"This is {count}×{name} from the card table, with {format_bytes(ram)} of RAM and ample disk assumed."]
    return Machine(gpus=gpus, host=host, notes=notes, is_imagined=True)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|sxm\d?|gb|[\W_]", "", name.lower())
