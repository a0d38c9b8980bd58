"""The probes' only way into the engine, other than its commands."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data.examples import Examples
from finetune_engine.hardware import detect
from finetune_engine.hardware.capabilities import Capabilities
from finetune_engine.hardware.device import identify
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.infer.chat import reply
from finetune_engine.infer.generation.engine import ContinuousEngine, create_engine
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.kernels import KERNEL_GROUPS
from finetune_engine.model.layerwise import LayerwiseLoader
from finetune_engine.model.probe import REFERENCE_MODE, Probe
from finetune_engine.model.race import Race
from finetune_engine.model.stored_tensors import StoredTensors
from finetune_engine.plan.memory import CONTEXT_BYTES
from finetune_engine.plan.timing import step_seconds
from finetune_engine.runs.create import create_run
from finetune_engine.runs.state import RunState
from finetune_engine.train import process as training
from finetune_engine.train.schedule import step_indices
from finetune_engine.train.stepper import StepInputs, Stepper
from finetune_engine.util.progress import Progress, ignore_progress
from probes.measures import Gradients, Step
from probes.probe import Settings, SkipError
from probes.weights import draw_weight, weight_shapes
from support import helpers

CUDA_CONTEXT_BYTES = CONTEXT_BYTES["cuda"]


@dataclass(frozen=True)
class Run:
    """A run folder, with the planner's settings and estimates."""

    path: Path
    settings: Settings
    tensor_bytes: int
    total_bytes: int
    step_seconds: float


class _AbandonedError(BaseException):
    """Ends a run at once. The engine would record an ordinary exception as a failure."""


def plan(path: Path, model: Path, data: Path, settings: Settings, gpu: str | None = None) -> Run:
    """Write a run folder with no held-out data, planned for one `gpu` of the GPU table or for this machine."""
    machine = machine_from_gpu_name(f"1x{gpu}") if gpu else detect()
    made = helpers.plan_for(model, data, machine, eval_fraction=0, **settings)
    if made.recommended is None and gpu is None and machine.gpus:
        raise SkipError("It does not fit this GPU.")
    option = made.require_recommended()
    create_run(RunFolder.at(path), made, option, machine)
    seconds = step_seconds(option.spec, made.model, made.workload, machine)
    return Run(path, option.spec.by_key(), option.memory.tensors, option.memory.total, seconds)


def train(
    run: Run, device: str, on_step: Callable[[int], None] | None = None, abandon_after: int | None = None
) -> list[Step]:
    """Train in this process, and return the run's steps. A run that is abandoned after a step writes no weights."""
    folder = RunFolder.open(run.path)
    folder.clear_requests()
    emit = RunFolder.emit

    def emit_and_call(self: RunFolder, event: object) -> None:
        emit(self, event)
        if event.type != "step":
            return
        if on_step:
            on_step(event.step)
        if event.step == abandon_after:
            raise _AbandonedError

    with mock.patch.object(RunFolder, "emit", emit_and_call), contextlib.suppress(_AbandonedError):
        if training.train(folder, device).status == "failed":
            raise RunState.read(folder).failure()
    return read_steps(run.path)


def first_gradients(run: Run, device: str) -> Gradients:
    """Return the gradient of each trained parameter in the run's first step, in fp32 and without a loss scale."""
    gradients: Gradients = {}

    def keep_gradients(stepper: Stepper, inputs: StepInputs, *_: object) -> None:
        stepper.accumulate_gradients(inputs.sequences, constants=inputs.constants)
        weights = stepper.model.named_parameters()
        gradients.update({name: weight.grad.float() for name, weight in weights if weight.grad is not None})
        raise _AbandonedError

    with mock.patch.object(Stepper, "step", keep_gradients):
        train(run, device)
    return gradients


def memory_settings(model: Path, hardware: str, tokens: int) -> Settings:
    """Return what the planner chooses to make a model fit a machine, with examples of this length."""
    made = helpers.plan_for(model, machine=machine_from_gpu_name(hardware), max_length=tokens)
    settings = made.require_recommended().spec.by_key()
    savings = ("activation_checkpointing", "offload_activations", "tile_tokens", "stream_layers")
    return {key: settings[key] for key in ("method", "precision", "micro_batch_tokens", *savings)}


def free_bytes_of(gpu: str) -> int:
    return machine_from_gpu_name(gpu).gpus[0].free_bytes


@contextlib.contextmanager
def random_layers(model: Path, device: str, on_load: Callable[[], None]) -> Iterator[None]:
    """Make the engine load a layer at a time, as it does a released quantised model, and draw each in place of reading.

    So no GPU or RAM ever holds the whole model in 16 bits.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    shapes = weight_shapes(config)
    listed = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    load = LayerwiseLoader.load

    def read(_: StoredTensors, name: str, *__: object) -> torch.Tensor:
        return draw_weight(config, name, shapes[name], device).cpu()

    def load_and_call(loader: LayerwiseLoader, progress: Progress) -> object:
        loaded = load(loader, progress)
        on_load()
        return loaded

    with (
        mock.patch("finetune_engine.model.load.stored_format", return_value="FP8"),
        mock.patch.object(StoredTensors, "open", return_value=StoredTensors({"drawn": listed})),
        mock.patch.object(StoredTensors, "read", read),
        mock.patch.object(LayerwiseLoader, "load", load_and_call),
    ):
        yield


def posing_as_t4() -> contextlib.AbstractContextManager[object]:
    """Return a context in which the engine chooses a GPU's kernels as it would on a T4. A CPU stays a CPU."""

    def identify_as_t4(device: torch.device) -> Capabilities:
        real = identify(device)
        return replace(real, compute_capability=(7, 5)) if real.kind == "cuda" else real

    return mock.patch("finetune_engine.hardware.device.identify", identify_as_t4)


def check_each_kernel(run: Run, device: str) -> dict[str, str | None]:
    """Return the notice that rejects each kernel that applies, or None for a sound one, by the kernel's name."""
    rejections: dict[str, str | None] = {}

    def check_each(probe: Probe, _: RunFolder, examples: Examples, *__: object) -> None:
        model = probe.model
        mode = model.mode
        assert mode.path == "packed", f"The model fell back to forward={mode.path}: {read_notices(run.path)}"
        micro_batch = examples.tokenized(range(8))
        for kernel in chain.from_iterable(KERNEL_GROUPS):
            model.set_forward_mode(mode)
            race = Race(probe, micro_batch)
            with model.deterministic_training():
                race.confirm([kernel])
            if race.notices or kernel in model.mode.kernels:
                rejections[kernel.name] = " ".join(race.notices) or None
        raise _AbandonedError

    with mock.patch("finetune_engine.train.trainer.choose_kernels", check_each):
        train(run, device)
    return rejections


def request_stop(run: Run) -> None:
    RunFolder.open(run.path).request_stop()


def read_steps(path: Path) -> list[Step]:
    steps = RunState.read(RunFolder.open(path)).steps.values()
    return [Step(step.loss, step.grad_norm, step.tokens, step.time) for step in steps]


def read_notices(path: Path) -> list[str]:
    return list(RunState.read(RunFolder.open(path)).notices)


def read_kernels(run: Run) -> list[str]:
    """Return the names of the optimisations that the run used last."""
    lines = RunFolder.open(run.path).events_file.read_text().splitlines()
    return [event["names"] for event in map(json.loads, lines) if event["type"] == "kernels"][-1]


def read_kernel_speedups(run: Run) -> dict[str, float]:
    """Return the speed-up that each trial of the start-up race measured."""
    file = RunFolder.open(run.path).kernels_file
    speedups = json.loads(file.read_text())["speedups"] if file.exists() else {}
    return {trial: round(speedup, 2) for trial, speedup in speedups.items()}


def changed_settings(run: Run) -> Settings:
    """Return the settings that the engine has changed since the plan, as it does when it runs out of memory."""
    now = RunFolder.open(run.path).read_spec().by_key()
    return {key: value for key, value in now.items() if value != run.settings[key]}


def batches(run: Run, steps: int) -> list[list[dict[str, list[int]]]]:
    """Return the `input_ids` and `labels` of the examples of the run's first steps."""
    settings = run.settings
    report = helpers.inspect(Path(settings["model"]), settings["data"], show=10**6, eval_fraction=0)
    examples = [example.model_dump(include={"input_ids", "labels"}) for example in report.examples]
    return [
        [examples[index] for index in step_indices(len(examples), settings["batch_size"], settings["seed"], step)]
        for step in range(1, steps + 1)
    ]


def generate_one_token(run: Run) -> None:
    """Load a run's result as `chat` does, and start a reply."""
    cancelled = threading.Event()
    cancelled.set()
    models = RunModels(RunFolder.open(run.path), None, ignore_progress)
    reply(models, [{"role": "user", "content": "Hi"}], len, cancelled)


class _RecordingRequest(TextRequest):
    def __init__(self, prompt_ids: list[int], max_new_tokens: int) -> None:
        super().__init__(prompt_ids, max_new_tokens, stop_ids=[])
        self.logits: list[torch.Tensor] = []

    def advance(self, logits: torch.Tensor) -> None:
        self.logits.append(logits.float().clone())
        super().advance(logits)


def batched_and_plain_logits(run: Run, prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits [tokens, vocab] of replies in one continuous batch, and of each on the plain path."""
    models = RunModels(RunFolder.open(run.path), None, ignore_progress)
    requests = [_RecordingRequest(prompt, 2 + index) for index, prompt in enumerate(prompts)]
    with models.using(base=False) as model:
        generation = create_engine(model)
        assert isinstance(generation, ContinuousEngine), f"It fell back to static batches: {models.notices}"
        generation.run(requests, lambda _: None)
        model.set_forward_mode(REFERENCE_MODE)
        sequences = [np.array(request.ids) for request in requests]
        plain = [model.next_token_logits(MicroBatch.padded([(ids, ids)], model.device)) for ids in sequences]
    expected = [logits[-len(request.logits) :] for logits, request in zip(plain, requests, strict=True)]
    return torch.stack([row for request in requests for row in request.logits]), torch.cat(expected).float()
