"""Check what only a GPU can show, with no network, in four commands of under nine minutes each.

`works` asks whether it works, `speed` how fast it is, `memory` how much memory it takes, and `large` whether large
models fit small cards. The exit status is 1 if a probe failed, timed out or was not reached. docs/gpu-check.md has the
details.
"""

# Only the standard library is imported here, because the other packages may come from the bundle.
import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from probes.catalog import COMMANDS
from probes.probe import Probe, Result, packages_folder

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = ("engine", "tuiapp", "csrc", "presets", "benchmarks", "tests")
DEADLINE_SECONDS = 520


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", choices=COMMANDS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a dry run on small shapes.")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Run the probes whose names start like this.")
    parser.add_argument("--bundle", type=Path, help="The folder that scripts/gpu_bundle.py wrote.")
    parser.add_argument("--results", type=Path, default=Path("gpu-check.jsonl"), help="The file to append to.")
    parser.add_argument("--deadline", type=float, default=DEADLINE_SECONDS, help="Seconds for the whole call.")
    parser.add_argument("--time-factor", type=float, default=1, help="Multiplies the deadline and every time limit.")
    parser.add_argument("--jobs", type=int, help="How many probes may run side by side.")
    arguments = parser.parse_args()

    probes = [probe for command in arguments.commands for probe in COMMANDS[command]]
    for prefix in arguments.only or []:
        if not any(probe.name.startswith(prefix) for probe in probes):
            parser.error(f"No probe starts with {prefix}. Choose from: {' '.join(probe.name for probe in probes)}")
    arguments.probes = [probe for probe in probes if probe.name.startswith(tuple(arguments.only or [""]))]
    if arguments.bundle and not any(arguments.bundle.glob("*.whl")):
        parser.error(f"There are no wheels in {arguments.bundle}. Run scripts/gpu_bundle.py, and copy its folder here.")
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs must be at least 1.")
    return arguments


def install_wheels(source: Path, target: Path) -> None:
    """Install a folder's wheels into a folder of their own, which leaves the machine's packages as they are."""
    wheels = sorted(source.glob("*.whl"))
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--root-user-action=ignore"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", target, *wheels]
    if wheels and subprocess.run(command, check=False).returncode:
        sys.exit("The bundle could not be installed. Check that it was made for this machine's Python version.")


def set_environment(device: str, scratch: Path) -> None:
    """Set what every probe inherits: this checkout ahead of installed packages, no Hub, and one GPU or none."""
    paths = [*(str(ROOT / name) for name in SOURCE_FOLDERS), str(packages_folder(scratch))]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "FINETUNE_HOME": str(scratch / "home"), "PYTHONUNBUFFERED": "1"}
    if device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # A launch sets this too.


def default_jobs(device: str) -> int:
    """Return how many probes run side by side. On a GPU each takes about two cores and a CUDA context."""
    cores = len(os.sched_getaffinity(0))
    return cores if device == "cpu" else min(8, max(2, cores // 2))


def unfinished_probes(probes: list[Probe], results: dict[str, Result]) -> list[str]:
    """Return the names to give `--only` to run the probes that had no time, with the probes whose files they read."""
    cut_off = [probe for probe in probes if results[probe.name].status in ("timed out", "not run")]
    return list(dict.fromkeys(probe.after or probe.name for probe in cut_off))


def main() -> None:
    started_at = time.monotonic()
    arguments = parse_arguments()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name, arguments.results.open("a") as results_file:
        scratch = Path(name).resolve()
        if arguments.bundle:
            for subfolder in {"", *(probe.own_packages or "" for probe in arguments.probes)}:
                install_wheels(arguments.bundle / subfolder, packages_folder(scratch, subfolder))
        set_environment(arguments.device, scratch)
        from probes.runner import Runner

        runner = Runner(
            device=arguments.device,
            scratch=scratch,
            results_file=results_file,
            deadline=started_at + arguments.deadline * arguments.time_factor,
            time_factor=arguments.time_factor,
            jobs=arguments.jobs or default_jobs(arguments.device),
        )
        results = runner.run(arguments.probes)
    counts = Counter(result.status for result in results.values())
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{summary}, in {time.monotonic() - started_at:.0f} s. The results are in {arguments.results}.")
    if unfinished := unfinished_probes(arguments.probes, results):
        print(f"To go on, run the same command with: --only {' '.join(unfinished)}")
    sys.exit(0 if counts.keys() <= {"passed", "skipped"} else 1)


if __name__ == "__main__":
    main()
