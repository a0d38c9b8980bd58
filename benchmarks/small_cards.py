"""Plans large models for small cards, and traces the engine's own step at each plan's settings on fake tensors."""

import tempfile
from pathlib import Path

import offline  # noqa: F401
from finetune_engine.util.units import GIB
from probes.targets import TARGETS
from support.tracing import estimate_and_trace

if __name__ == "__main__":
    for target in TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            option, estimate, traced = estimate_and_trace(target, Path(folder))
        settings = option.spec.by_key()
        savings = {key: settings[key] for key in ("stream_layers", "offload_activations", "tile_tokens")}
        print(
            f"{target.name}: {option.name} with {savings} needs {option.memory.total / GIB:.1f} GiB.",
            f"Its tensors are traced at {traced / GIB:.2f} GiB, and estimated at {estimate / traced - 1:+.1%}.",
            flush=True,
        )
