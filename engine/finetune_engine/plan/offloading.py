"""These functions estimate what waits outside a device's memory, and whether that is in RAM or on disk."""

from typing import NamedTuple

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.sizes import RAM_LEFT_BY_PINNING
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.plan.activations import residual_dtype_bytes
from finetune_engine.plan.state import compute_dtype_bytes, host_embedding_bytes, streamed_bytes
from finetune_engine.plan.workload import Workload

PROCESS_BYTES = 3 * 2**29
"""Each process holds this much RAM for Python, torch and the GPU's libraries."""


class Offloaded(NamedTuple):
    """The bytes that one process keeps on the host."""

    activations: int = 0
    embedding: int = 0
    pinned_layers: int = 0
    mapped_layers: int = 0
    """These are read from a file in each pass, since RAM has no room for them."""
    written_layers: int = 0
    """Those of the mapped layers that differ from the model's own files, and so need a file in the cache folder."""

    @property
    def ram(self) -> int:
        return self.activations + self.embedding + self.pinned_layers


def estimate_offloaded(spec: Spec, model: ModelFacts, workload: Workload, machine: Machine) -> Offloaded:
    activations = 0
    if spec.offload_activations:
        tokens = max(size.tokens for size in workload.largest_micro_batches(spec))
        layer_input = tokens * model.hidden_size * residual_dtype_bytes(spec, model)
        activations = int(spec.checkpointed_layers(model.layers) * layer_input)
    if not spec.stream_layers:
        return Offloaded(activations)
    layers = streamed_bytes(spec, model)
    room = machine.host.ram_free_bytes // spec.devices - PROCESS_BYTES - RAM_LEFT_BY_PINNING - activations
    pinned = max(0, min(layers, room)) if machine.gpus else 0
    is_as_stored = model.stored_width == compute_dtype_bytes(spec) and not (model.stored_as or model.experts)
    written = 0 if is_as_stored and spec.method == "lora" else layers - pinned
    return Offloaded(activations, host_embedding_bytes(spec, model), pinned, layers - pinned, written)
