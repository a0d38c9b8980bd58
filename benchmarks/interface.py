"""How quickly the wizard answers in a real terminal, and what an open monitor costs. It downloads SmolLM2-135M."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import pexpect
import psutil

import offline
from finetune_engine.contract import events
from finetune_engine.contract.presets import catalogue, default_model
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.plan.catalogue import facts_of
from finetune_engine.plan.recommend import make_plan
from finetune_engine.runs.state import RunState
from support.helpers import COMMAND, cli, wait_until


def opened(*arguments: object, until: str) -> pexpect.spawn:
    environment = os.environ | {"TERM": "xterm-256color"}
    terminal = pexpect.spawn(COMMAND[0], [*COMMAND[1:], *map(str, arguments)], env=environment, dimensions=(24, 80))
    terminal.delaybeforesend = None
    terminal.expect(until, timeout=120)
    return terminal


def drain(terminal: pexpect.spawn, seconds: float) -> None:
    with suppress(pexpect.TIMEOUT):
        terminal.expect(pexpect.EOF, timeout=seconds, searchwindowsize=100)


def seconds_of(work: Callable[[], object]) -> float:
    began, _kept = time.perf_counter(), work()
    return time.perf_counter() - began


def report(name: str, seconds: list[float]) -> None:
    print(
        f"{name}: median {statistics.median(seconds) * 1000:.0f} ms, slowest {max(seconds) * 1000:.0f} ms", flush=True
    )


def press(terminal: pexpect.spawn, key: str, answer: str) -> float:
    drain(terminal, 0.37)
    terminal.expect([r"(?s).+", pexpect.TIMEOUT], timeout=0)
    return seconds_of(lambda: (terminal.send(key), terminal.expect(answer)))


def during_training(scratch: Path) -> None:
    """Every step is the same 4 examples, so that stretches with and without a monitor can be compared."""
    data = offline.save_pairs(
        [(text[:100], text[100:200]) for text in offline.prose() if len(text) > 200][:4], scratch / "data.jsonl"
    )
    folder = RunFolder.at(scratch / "run")
    cli(
        "train",
        "--model",
        default_model(False),
        "--data",
        data,
        "--set=max_steps=100000",
        "--detach",
        "--out",
        folder.path,
    )
    wait_until(lambda: RunState.read(folder).step > 3)
    terminal = opened("watch", folder.path, until="tokens/s")
    monitor, speeds, shares = psutil.Process(terminal.pid), {True: [], False: []}, []
    report("A key while training", [press(terminal, "m", ("Loss", "smoothed")[n % 2]) for n in range(20)])
    for is_open in (True, False) * 8:
        monitor.resume() if is_open else monitor.suspend()
        first, _ = RunState.read(folder).step + 1, monitor.cpu_percent()
        drain(terminal, 8)
        shares += [monitor.cpu_percent()] * is_open
        speeds[is_open] += [step.seconds for number, step in RunState.read(folder).steps.items() if number > first]
    monitor.kill()
    cli("stop", folder.path)
    slowdown = statistics.median(speeds[True]) / statistics.median(speeds[False]) - 1
    print(f"The monitor uses {statistics.median(shares):.1f}% of a core, and changes a step's time by {slowdown:+.1%}")


def long_run(folder: RunFolder) -> None:
    def append(first: int, count: int) -> None:
        line = events.Step(
            step=0, loss=1.234567, learning_rate=1e-4, grad_norm=0.5, tokens=900, seconds=1
        ).model_dump_json()
        with folder.events_file.open("a") as file:
            file.writelines(line.replace('"step":0', f'"step":{step}') + "\n" for step in range(first, first + count))

    folder.events_file.write_text("")
    folder.emit(events.Start(step=0, total_steps=2 * 10**6, train_examples=1, eval_examples=0, trainable_parameters=1))
    append(1, 10**6)
    folder.emit(events.End(status="stopped"))
    report(
        "`watch` on a million events",
        [seconds_of(partial(opened, "watch", folder.path, until="1,000,000")) for _ in range(3)],
    )
    terminal, sizes = opened("watch", folder.path, until="1,000,000"), []
    for number in range(20):
        append(10**6 + 1 + number * 10_000, 10_000)
        drain(terminal, 1.1)
        sizes.append(psutil.Process(terminal.pid).memory_info().rss >> 20)
    print(f"Its memory after 50,000 more: {sizes[4]} MiB; after 200,000 more: {sizes[-1]} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["FINETUNE_HOME"] = name
        report("The first frame", [seconds_of(partial(opened, until="New run")) for _ in range(10)])
        request, model = Spec.request({"model": "any"}), facts_of(catalogue()[-1])
        report(
            "Planning again",
            [
                seconds_of(partial(make_plan, request, machine_from_gpu_name(machine), model, None))
                for machine in ("T4", "2xT4", "4xL4", "8xH100") * 3
            ],
        )
        during_training(Path(name))
        long_run(RunFolder.at(Path(name, "run")))
