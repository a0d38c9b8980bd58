"""The fused optimizer against `clip_grad_norm_` plus torch's fused AdamW, on a real model's tensors.

On a CPU they are SmolLM2-135M's, and on a GPU Qwen2-0.5B's.
"""

import statistics
import time
from collections.abc import Callable

import torch
import transformers
from rich.console import Console
from rich.table import Table

from offline import QWEN2_05B, SMOLLM2_135M
from finetune_engine.hardware.device import select_device
from finetune_engine.util.locations import cache_dir
from finetune_kernels.backends import choose_backend
from finetune_kernels.optimizer import FusedAdamW
from finetune_kernels.table import DtypeLayout, TensorGroup

FP32, BF16 = torch.float32, torch.bfloat16
LAYOUTS = {16: DtypeLayout(FP32, FP32, FP32), 12: DtypeLayout(BF16, BF16, FP32), 8: DtypeLayout(BF16, BF16, BF16)}


def medians(works: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Seconds a call, with the contenders taking turns."""
    calls = 20 if device.type == "cuda" else 1
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(8):
        for name, work in works.items():
            wait()
            began = time.perf_counter()
            for _ in range(calls):
                work()
            wait()
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def create_optimizer(
    shapes: list[torch.Size], layout: DtypeLayout, device: torch.device
) -> tuple[FusedAdamW, TensorGroup]:
    """Return the fused optimizer on random weights and gradients, and the tensor group that launches its kernels."""
    weights = [torch.randn(shape, device=device).to(layout.weight) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    backend, notice = choose_backend(device, cache_dir() / "kernels")
    assert notice is None, notice
    optimizer = FusedAdamW(weights, 1e-5, max_grad_norm=1, moment_dtype=layout.moment, backend=backend)
    (parameters,) = optimizer._collect()[0].values()
    return optimizer, backend(layout, parameters)


def update_bytes(layout: DtypeLayout) -> int:
    """Return the bytes that the update kernel reads and writes for each parameter."""
    return 2 * layout.weight.itemsize + layout.gradient.itemsize + 4 * layout.moment.itemsize


def time_parts(shapes: list[torch.Size], layout: DtypeLayout, device: torch.device) -> dict[str, float]:
    """Return the seconds of a whole step, of each of its parts, and of a plain copy of the update's bytes."""
    count = sum(shape.numel() for shape in shapes)
    optimizer, tensor_group = create_optimizer(shapes, layout, device)
    _, flat_group = create_optimizer([torch.Size([count])], layout, device)
    # With one element in each tensor, the kernels take no time, and the host's work is all that is left.
    tiny_optimizer, _ = create_optimizer([torch.Size([1])] * len(shapes), layout, device)
    source, target = torch.ones(2, count * update_bytes(layout) // 8, device=device)
    one = torch.ones((), device=device)
    parts = {
        "step": optimizer.step,
        "host": tiny_optimizer.step,
        "norm": tensor_group.sum_squares,
        "update": lambda: tensor_group.update(one),
        "update_of_one_tensor": lambda: flat_group.update(one),
        "copy": lambda: target.copy_(source),
    }
    return medians(parts, device)


def measure(shapes: list[torch.Size], layout: DtypeLayout, device: torch.device) -> dict[str, float]:
    """Return the seconds of our step and of torch's, and the shares of a copy's bandwidth that ours reaches."""
    ours, tensor_group = create_optimizer(shapes, layout, device)
    weights = ours.param_groups[0]["params"]
    theirs = torch.optim.AdamW(weights, 1e-5, fused=True)
    count = sum(weight.numel() for weight in weights)
    copied = min(count, 2**28 if device.type == "cuda" else 2**27)
    source, target = (torch.ones(copied, device=device) for _ in range(2))
    one = torch.ones((), device=device)
    seconds = medians(
        {
            "ours": ours.step,
            "torch": lambda: (torch.nn.utils.clip_grad_norm_(weights, 1), theirs.step()),
            "update": lambda: tensor_group.update(one),
            "copy": lambda: target.copy_(source),
        },
        device,
    )
    updated = count * update_bytes(layout)
    copy_rate = 2 * source.nbytes / seconds["copy"]
    return seconds | {
        "copy_rate": copy_rate,
        "update_share": updated / seconds["update"] / copy_rate,
        "step_share": (updated + count * layout.gradient.itemsize) / seconds["ours"] / copy_rate,
    }


def parameter_shapes(device: torch.device) -> list[torch.Size]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(QWEN2_05B if device.type == "cuda" else SMOLLM2_135M)
    return [parameter.shape for parameter in model.parameters()]


def speed_table(device: torch.device) -> Table:
    shapes = parameter_shapes(device)
    headings = ("Bytes", "Clip + step", "torch", "Ratio", "Copy", "Update, of copy", "Clip + step, of copy")
    caption = "torch keeps moments in the weights' dtype, so its bf16 rows move 8 bytes a parameter."
    table = Table(*headings, title=f"AdamW on {sum(shape.numel() for shape in shapes):,} parameters", caption=caption)
    for size, layout in LAYOUTS.items():
        got = measure(shapes, layout, device)
        times = [f"{got[name] * 1e3:.2f} ms" for name in ("ours", "torch")]
        shares = [f"{got[name]:.0%}" for name in ("update_share", "step_share")]
        table.add_row(
            str(size), *times, f"{got['torch'] / got['ours']:.2f}×", f"{got['copy_rate'] / 1e9:.0f} GB/s", *shares
        )
    return table


if __name__ == "__main__":
    Console(width=120).print(speed_table(select_device()))
