"""The planner's memory against 27 real CPU runs: live tensors, and the fullest rank's resident memory."""

import itertools
import statistics
import tempfile
from pathlib import Path

import offline  # noqa: F401 - puts the tests' helpers on the path
from finetune_engine.util.units import format_bytes
from support import peaks

SHAPES = [("short", False), ("long", False), ("long", True), ("short", True)]


def cases() -> list[peaks.Case]:
    """Every architecture, method and strategy, with the lengths and checkpointing going round."""
    grid = itertools.product(peaks.MODELS, ("full", "lora", "qlora"), ("single", "ddp", "fsdp"))
    return [
        peaks.Case(a, method, *shape, strategy) for (a, method, strategy), shape in zip(grid, itertools.cycle(SHAPES))
    ]


def main() -> None:
    errors: dict[str, list[float]] = {"Live": [], "Resident": []}
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases():
            got = peaks.measure(case, Path(scratch))
            errors["Live"].append(live := got.predicted_live / got.live - 1)
            errors["Resident"].append(resident := got.predicted_resident / got.resident - 1)
            name = (
                f"{case.architecture} {case.method} {case.strategy} {case.length}"
                + " checkpointed" * case.checkpointing
            )
            sizes = (format_bytes(got.live), format_bytes(got.resident))
            print(f"{name:42} live {sizes[0]:>8} {live:+6.1%}   resident {sizes[1]:>8} {resident:+6.1%}", flush=True)
    for name, values in errors.items():
        median = statistics.median(map(abs, values))
        print(f"{name}: median error {median:.1%}, from {min(values):+.1%} to {max(values):+.1%}")


if __name__ == "__main__":
    main()
