"""What was detected."""

from rich.console import Group
from rich.table import Table

from finetune_engine.hardware import Box
from finetune_engine.units import format_bytes
from finetune_tui.text import literal
from finetune_tui.views.bars import Bar


def hardware_view(box: Box) -> Group:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)

    def add_memory(label: str, name: str, free: int, total: int) -> None:
        amount = f"{format_bytes(free)} free of {format_bytes(total)}"
        table.add_row(label, literal(name), Bar(free, total, "green", width=12), amount)

    for number, gpu in enumerate(box.gpus):
        add_memory(f"GPU {number}", gpu.name, gpu.free_bytes, gpu.total_bytes)
    if not box.gpus:
        table.add_row("GPU", "none")
    add_memory("RAM", "", box.host.ram_free_bytes, box.host.ram_total_bytes)
    table.add_row("Cores", str(box.host.cores))
    table.add_row("Disk", f"{format_bytes(box.host.disk_free_bytes)} free")
    notes = [literal(note, "yellow") for note in box.notes]
    if not box.gpus:
        notes.append(literal("Training will run on the CPU, which suits models of up to about 0.5B parameters."))
    return Group(table, *([""] if notes else []), *notes)
