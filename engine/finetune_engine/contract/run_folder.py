"""Defines the run folder, which is the only interface between a training process and the front ends."""

import contextlib
import fcntl
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, Self, get_args

from pydantic import BaseModel, TypeAdapter

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.contract.events import Event, append_event
from finetune_engine.contract.input_paths import INPUT_KEYS, InputPaths, is_present, paths_of
from finetune_engine.contract.integrity import damage_in_checkpoint, damage_in_result
from finetune_engine.contract.kernel_faults import KernelsAtWork
from finetune_engine.contract.spec import Spec
from finetune_engine.contract.spec_file import read_spec_file, rewrite_spec_file
from finetune_engine.util.locations import expand_home

NOTE_FILE = "finetune.json"
LINEAGE_FILE = "lineage.json"

_RESERVE_BYTES = 2**16
_OOM_FALLBACK_FILE = "retreat"
_UNREADABLE_NOTE = f"{NOTE_FILE} cannot be read"

Holder = Literal["supervisor", "engine"]
ControlRequest = Literal["stop", "save", "kill"]


class OomFallback(BaseModel):
    """Changes one spec key after an out-of-memory error, so that the same result needs less memory."""

    key: str
    value: bool | int

    @property
    def notice(self) -> str:
        return f"Memory ran out, so the run goes on with {self.key}={str(self.value).lower()}."


@dataclass(frozen=True)
class _Entry:
    """A file or a folder of every run. As an attribute of a `RunFolder`, it reads as its path in that run."""

    name: str

    def __get__(self, folder: "RunFolder", owner: type | None = None) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    """Names the files of one run, and reads and writes its spec, requests and locks."""

    path: Path

    spec_file = _Entry("run.yaml")
    deepspeed_file = _Entry("deepspeed.json")
    events_file = _Entry("events.jsonl")
    plan_file = _Entry("plan.json")
    kernels_file = _Entry("kernels.json")
    kernel_faults_file = _Entry("kernel_faults.json")
    fp32_parts_file = _Entry("fp32_parts.json")
    """The list of the modules that have overflowed fp16, and so run in fp32."""
    reference_dir = _Entry("reference")
    """The folder of the reference model's log-probabilities, which DPO and KTO compare with."""
    eval_file = _Entry("eval.json")
    held_out_dir = _Entry("held_out")
    calibration_file = _Entry("calibration.json")
    validation_file = _Entry("validation.json")
    """An encoder run's rows, each with an answer from a model that did not train on it."""
    score_file = _Entry("score.json")
    search_file = _Entry("search.json")
    budget_file = _Entry("budget.json")
    replay_file = _Entry("replay.jsonl")
    losses_dir = _Entry("losses")
    log_file = _Entry("engine.log")

    parent_dir = _Entry("parent")
    """The run's own copy of all that it inherits from the run that it goes on from."""
    checkpoints_dir = _Entry("checkpoints")
    model_dir = _Entry("model")
    best_checkpoint = _Entry("checkpoints/best")
    initial_checkpoint = _Entry("checkpoints/initial")
    """The weights of step 0 wait here, for as long as a search or the result may need them."""

    control_dir = _Entry("control")
    hang_marker = _Entry("control/first-exchange-hung")
    """The file that a rank leaves when its first collective operation never ends."""
    kernels_marker = _Entry("control/kernels-in-use")
    """The engine's note of the fast paths that are at work. It outlasts a crash."""
    hung_stacks_file = _Entry("control/hung-stacks")
    """The file to which a rank writes its threads' stacks before it ends, if one of its passes hangs."""

    @classmethod
    def at(cls, path: str | Path) -> Self:
        """Return the run folder at `path`, which need not exist yet."""
        return cls(expand_home(path).resolve())

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Return the run folder at `path`, or raise an error if there is no run there."""
        folder = cls.at(path)
        if not folder.holds_run():
            raise InputError(
                "Not a run folder", f"There is no run.yaml in {folder.path}.", "`finetune-tui runs` lists your runs."
            )
        return folder

    def holds_run(self) -> bool:
        return os.path.isfile(self.spec_file)  # noqa: PTH113 - unlike pathlib's, it is false for an impossible name

    def accelerate_file(self, machine_rank: int = 0) -> Path:
        return self.path / (f"accelerate-{machine_rank}.yaml" if machine_rank else "accelerate.yaml")

    def launch_script(self, machine_rank: int) -> Path:
        return self.path / f"launch-{machine_rank}.sh"

    def usable_checkpoints(self) -> list[str]:
        """Return the checkpoints' names: the best one, and then the others from newest to oldest."""
        return [path.name for path in (self.best_checkpoint, *reversed(self.checkpoints())) if path.is_dir()]

    def checkpoints(self) -> list[Path]:
        """Return the step checkpoints, from oldest to newest."""
        return sorted(self.checkpoints_dir.glob("step-*"))

    def has_trained(self) -> bool:
        """Return whether the run has weights to use or to go on from."""
        return self.model_dir.is_dir() or bool(self.checkpoints())

    def read_spec(self) -> Spec:
        """Read run.yaml, with each input's path as it is now, if it has moved with the run."""
        has_trained = self.model_dir.is_dir() or self.checkpoints_dir.is_dir()
        return InputPaths.of(self.path).relocated(read_spec_file(self.spec_file), self.path, has_trained)

    def replace_spec(self, spec: Spec, reasons: Mapping[str, str] | None = None) -> None:
        """Rewrite run.yaml. A key keeps its comments unless its value changes, and `reasons` gives new ones."""
        has_moved_inputs = any(getattr(read_spec_file(self.spec_file), key) != getattr(spec, key) for key in INPUT_KEYS)
        rewrite_spec_file(self.spec_file, spec, reasons or {})
        if has_moved_inputs:
            InputPaths.record(self.path, spec)

    def require_inputs(self, spec: Spec, *keys: str) -> None:
        """Raise an error that says how to point the run at them, if these local inputs are not on this machine."""
        for key in keys:
            if missing := next((path for path in paths_of(spec, key) if not is_present(path)), None):
                what = "base model" if key == "model" else "data"
                value = "PATH,PATH" if key == "data" and len(spec.source_paths) > 1 else "PATH"
                cause = f"There is no {missing}, and no copy of it near the run's folder."
                raise InputError(f"The run's {what} is not here", cause, f"Add --set {key}={value} to say where it is.")

    def is_read_only(self) -> bool:
        return not (os.access(self.path, os.W_OK) and self.path.stat().st_mode & 0o222)

    def require_model(self, checkpoint: str | None = None) -> Path:
        """Return what `find_model` does, once its files have proved intact. A large file is read only once."""
        saved = self.find_model(checkpoint)
        if damage := damage_in(saved):
            next_step = "Copy the run again from where it was trained, or train it again."
            intact = (name for name in self.usable_checkpoints() if not damage_in(self.checkpoints_dir / name))
            if name := next(intact, None):
                next_step += f" Until then, chat, eval, predict and serve can use the intact --checkpoint {name}."
            raise _damaged(saved, damage, next_step)
        return saved

    def find_model(self, checkpoint: str | None = None) -> Path:
        """Return the folder of the result, or of a checkpoint that is given by its name or its step."""
        known = self.usable_checkpoints()
        if checkpoint is not None:
            name = f"step-{int(checkpoint):08}" if checkpoint.isdecimal() else checkpoint
            if name not in known:
                cause = f"The run has {', '.join(known) or 'none'}."
                raise InputError(f"There is no checkpoint '{checkpoint}'", cause, "Name one, or leave the option out.")
            return self.checkpoints_dir / name
        if not self.model_dir.is_dir():
            action = "wait for it with `finetune-tui watch" if self.is_live() else "train it with `finetune-tui resume"
            next_step = f"First {action} {self.path}`."
            if known:
                next_step += f" Or chat with --checkpoint {known[0]}."
            cause = "A model is written when a run finishes or is stopped."
            raise InputError("This run has no model yet", cause, next_step)
        return self.model_dir

    def emit(self, event: Event) -> None:
        """Append an event to the run's event log."""
        append_event(self.events_file, event)

    def request(self, kind: ControlRequest) -> None:
        """Leave a request for the engine or its supervisor."""
        (self.control_dir / kind).touch()

    def has_request(self, kind: ControlRequest) -> bool:
        return (self.control_dir / kind).exists()

    def take_request(self, kind: ControlRequest) -> bool:
        """Return whether the request was made, and remove it."""
        if was_there := self.has_request(kind):
            (self.control_dir / kind).unlink(missing_ok=True)
        return was_there

    def request_stop(self) -> None:
        self.request("stop")

    def stop_requested(self) -> bool:
        return self.has_request("stop")

    def request_stop_after(self, step: int) -> None:
        (self.control_dir / f"stop-after-{step}").touch()

    def must_stop_after(self, step: int) -> bool:
        return self.stop_requested() or (self.control_dir / f"stop-after-{step}").exists()

    def clear_requests(self) -> None:
        for path in self.control_dir.glob("stop-after-*"):
            path.unlink(missing_ok=True)
        for name in (*get_args(ControlRequest), _OOM_FALLBACK_FILE):
            (self.control_dir / name).unlink(missing_ok=True)

    def request_oom_fallback(self, fallback: OomFallback) -> None:
        """Ask the supervisor to launch again with `fallback` applied.

        The request is a symlink, which is made in one step, so a rank that is killed never leaves half of one.
        """
        with contextlib.suppress(FileExistsError):  # Another rank has asked for the same.
            (self.control_dir / _OOM_FALLBACK_FILE).symlink_to(fallback.model_dump_json())

    def take_oom_fallback(self) -> OomFallback | None:
        """Return the fallback that a rank has requested, if any, and remove the request."""
        if not (link := self.control_dir / _OOM_FALLBACK_FILE).is_symlink():
            return None
        fallback = OomFallback.model_validate_json(str(link.readlink()))
        link.unlink()
        return fallback

    def apply_oom_fallback(self, fallback: OomFallback) -> Spec:
        """Record the fallback in run.yaml, and return the new spec."""
        spec = self.read_spec().replace({fallback.key: fallback.value})
        self.replace_spec(spec, {fallback.key: "Memory ran out with the earlier value."})
        return spec

    def with_kernel_advice(self, next_step: str) -> str:
        """Return the next step after a failure that a kernel could explain, naming `kernels=off` if any was in use."""
        at_work = KernelsAtWork.read(self.kernels_marker)
        if not (at_work and at_work.has_raced_kernels):
            return next_step
        return f"{next_step} A fused kernel may be at fault: try `finetune-tui resume {self.path} --set kernels=off`."

    def reserve_disk_space(self) -> None:
        """Reserve disk space that is released when a run fails, so that on a full disk it can still say why."""
        (self.control_dir / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))

    def release_disk_space(self) -> None:
        (self.control_dir / "reserve").unlink(missing_ok=True)

    def lock(self, holder: Holder) -> IO[bytes]:
        """Claim the folder until the returned file is closed. The kernel lets go when its holder dies."""
        self.control_dir.mkdir(exist_ok=True)
        file = (self.control_dir / f"{holder}.lock").open("ab")
        for _ in range(10):  # A reader in `is_live` holds the lock for an instant.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            time.sleep(0.02)
        file.close()
        raise self.already_running()

    def already_running(self) -> InputError:
        """Return the error to show when a second engine would write to the folder."""
        return InputError(
            "This run is already training",
            f"An engine is writing to {self.path}.",
            f"Follow it with `finetune-tui watch {self.path}`.",
        )

    def unwritable(self, error: OSError) -> InputError:
        """Return the error to show when writing to the folder has failed."""
        next_step = "Free some space, or choose another folder."
        return InputError(f"Cannot write to {self.path}", summarise(error), next_step)

    def is_live(self) -> bool:
        """Return whether a supervisor or an engine holds a lock on the folder."""
        return any(map(self.is_locked_by, get_args(Holder)))

    def is_locked_by(self, holder: Holder) -> bool:
        if (path := self.control_dir / f"{holder}.lock").exists():
            with path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
        return False


class ModelMetadata(BaseModel):
    """Says at which step weights were saved, and from what. It lies in `model/` and in each checkpoint."""

    step: int
    data_format: str
    end_ids: list[int] = []
    """The tokens that the trained replies end with."""
    is_final: bool = False
    is_worse: bool = False
    """Whether these weights are clearly worse than those that the run started from."""
    has_chat_template: bool = False
    """Whether the base has a chat template of its own, and so still chats after training on plain text."""
    auto_class: str = "AutoModelForCausalLM"
    """The class of transformers that loads these weights or, for an adapter, the base to put it on."""
    base_fingerprint: str | None = None
    data_fingerprint: str | None = None
    read_from: dict[str, str] = {}
    """A hash of each file and setting that the examples were made from, which no change of the reader alters."""
    checksums: dict[str, str] = {}
    """In a result, the checksums of its other files. A checkpoint has them in its state."""

    @property
    def continues_text(self) -> bool:
        """Whether the model continues a text where another would reply to it."""
        return self.data_format == "text" and not self.has_chat_template

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / NOTE_FILE).read_bytes())
        except (OSError, ValueError):
            raise _damaged(folder, _UNREADABLE_NOTE, "Copy the run again from where it was trained.") from None

    def write(self, folder: Path) -> None:
        (folder / NOTE_FILE).write_text(self.model_dump_json(indent=2) + "\n")

    def notices(self, folder: RunFolder) -> list[str]:
        """Return a notice if this result is untrained, is worse for its training, or is older than a checkpoint."""
        if self.is_worse:
            return ["Training made this model worse than the one that the run started from."]
        if self.is_final and self.step == 0:
            return ["No step improved on the model that the run started from, so this is that model, unchanged."]
        latest = max((int(path.name.removeprefix("step-")) for path in folder.checkpoints()), default=0)
        if self.is_final or latest <= self.step:
            return []
        return [f"This is the model of step {self.step}, and the run has a later checkpoint, {latest}."]


class Ancestor(BaseModel):
    """A run that goes on from another one records all the runs that it descends from, each as one of these."""

    run: str
    """The run's folder, as it was named at the time."""
    step: int
    data: list[str]


LINEAGE = TypeAdapter(list[Ancestor])


def ancestors_of(folder: RunFolder) -> list[Ancestor]:
    """Return the runs that this one descends from, from the first to its parent."""
    path = folder.parent_dir / LINEAGE_FILE
    return LINEAGE.validate_json(path.read_bytes()) if path.exists() else []


def damage_in(saved: Path) -> str | None:
    """Say what is wrong with the folder of a result or of a checkpoint, if anything."""
    try:
        note = ModelMetadata.read(saved)
        return damage_in_result(saved, note.checksums) if saved.name == "model" else damage_in_checkpoint(saved)
    except InputError:
        return _UNREADABLE_NOTE
    except OSError as error:
        return f"a file cannot be read ({summarise(error)})"


def _damaged(saved: Path, damage: str, next_step: str) -> InputError:
    return InputError("The run's model is damaged", f"In {saved}, {damage}.", next_step)
