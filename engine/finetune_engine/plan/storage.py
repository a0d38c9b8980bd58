"""What a run needs of the host: RAM while it loads and saves, and disk."""

from typing import NamedTuple

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.sizes import FILE_BYTES
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.plan.state import optimizer_bytes, state_of_a_rank, trainable_parameters, trained_width
from finetune_engine.util.units import GIB, format_bytes

_PROCESS_BYTES = 3 * GIB // 2
"""Python, torch and a card's libraries."""


class HostNeeds(NamedTuple):
    ram_at_load: int
    ram_at_save: int
    download: int
    checkpoint: int
    checkpoints: int
    """All that exist at once: those kept, the one being written, and the best one's weights."""
    result: int
    export: int

    @property
    def ram(self) -> int:
        return max(self.ram_at_load, self.ram_at_save)


def estimate_host(spec: Spec, model: ModelFacts, machine: Machine) -> HostNeeds:
    """On a CPU box, the RAM is that beyond the devices' own."""
    stored, weights = model.parameters * model.stored_width, trainable_parameters(spec, model) * trained_width(spec)
    checkpoint = weights + optimizer_bytes(spec, model)
    always = (_PROCESS_BYTES + sum(state_of_a_rank(spec, model)) * spec.cpu_offload) * spec.devices * bool(machine.gpus)
    # Files are mapped and taken a layer at a time. Experts are rearranged first, which under FSDP copies them all.
    is_copied = spec.strategy == "fsdp" and model.layer_dims.experts_a_token
    loading = stored if is_copied else 4 * max(model.parameters // model.layers, model.vocab_size * model.hidden_size)
    gathered = weights if spec.strategy in ("fsdp", "zero2") else 0
    writing = min(FILE_BYTES * (spec.devices if gathered else 1), checkpoint) * bool(machine.gpus)
    return HostNeeds(
        ram_at_load=always + loading * spec.devices,
        ram_at_save=always + max(gathered, writing),
        download=stored * model.needs_download,
        checkpoint=checkpoint,
        checkpoints=(spec.keep_checkpoints + 1) * checkpoint + weights * bool(spec.eval_fraction or spec.eval_data),
        result=weights,
        export=stored,
    )


def disk_room(needs: HostNeeds, machine: Machine) -> int:
    """What is left for the run folder, once the model is downloaded."""
    room = machine.host.disk_free_bytes - needs.download * (machine.host.cache_free_bytes is None)
    return max(0, min(room, (machine.platform and machine.platform.quota_bytes) or room))


def disk_warning(needs: HostNeeds, machine: Machine) -> str | None:
    room = disk_room(needs, machine)
    where = f"{format_bytes(room)} can be used" + (f" on {machine.platform.name}" if machine.platform else "")
    if (training := needs.checkpoints + needs.result) > room:
        return (
            f"Checkpoints and the result need {format_bytes(training)} of disk, and {where}. "
            "The run stops at a checkpoint that does not fit; use a larger disk, or an adapter."
        )
    if (everything := training - needs.checkpoint + needs.export) > room:
        return (
            f"With a merged export, the run needs {format_bytes(everything)} of disk, and {where}. "
            "Export to another disk, or delete checkpoints/ first."
        )
    return None
