"""`kill -9` at 56 seeded moments. Every run must still end with the uninterrupted run's weights, bit for bit."""

import itertools
import os
import random
import sys
import tempfile
from pathlib import Path

import offline  # noqa: F401 - puts the tests' helpers on the path
from support import kills

MOMENTS = ["start-up"] * 2 + ["step"] * 5 + ["checkpoint"] * 5


def main() -> None:
    passed = True
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"FINETUNE_HOME": name, "OMP_NUM_THREADS": "1"}
        for seed, (strategy, method) in enumerate(itertools.product(("single", "fsdp"), ("full", "lora"))):
            straight, killed = (
                kills.plan(Path(name), f"{kind}-{seed}", method, strategy) for kind in ("straight", "killed")
            )
            moments = random.Random(seed).sample(MOMENTS, len(MOMENTS)) + ["final save"] * 2
            torn = [kills.kill_at(killed, moment, 100 * seed + number) for number, moment in enumerate(moments)]
            torn = [was_torn for was_torn in torn if was_torn is not None]
            passed &= (is_same := kills.final_weights(killed) == kills.final_weights(straight))
            print(
                f"{strategy} {method}: {len(torn)} kills, {sum(torn)} in mid-write, weights",
                "identical" if is_same else "DIFFER",
                flush=True,
            )
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
