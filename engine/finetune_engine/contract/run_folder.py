"""The run folder: the only interface between the engine and the front ends."""

import contextlib
import fcntl
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, Self, get_args

import yaml
from pydantic import BaseModel

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.contract.events import Event, append_event
from finetune_engine.contract.spec import Spec, flatten
from finetune_engine.util.disk import replace_text
from finetune_engine.util.locations import expand_home

FORMAT_VERSION = 1
NOTE_FILE = "finetune.json"

_RESERVE_BYTES = 2**16

Holder = Literal["supervisor", "engine"]
ControlRequest = Literal["stop", "save", "kill"]


class OomFallback(BaseModel):
    """A change to the spec that needs less memory for the same result."""

    key: str
    value: bool | int

    @property
    def notice(self) -> str:
        return f"Memory ran out, so the run goes on with {self.key}={str(self.value).lower()}."


def spec_to_yaml(spec: Spec, reasons: Mapping[str, str]) -> str:
    """The text of run.yaml, with the reason for each automatic choice as a comment above its key."""
    parts = [f"format_version: {FORMAT_VERSION}\n"]
    for key, value in spec.model_dump(mode="json").items():
        for name, reason in reasons.items():
            if name.partition(".")[0] == key and name not in spec.set_by_user:
                parts.append(f"# {reason}\n")
        parts.append(yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=1000))
    return "".join(parts)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> Self:
        return cls(expand_home(path).resolve())

    @classmethod
    def open(cls, path: str | Path) -> Self:
        folder = cls.at(path)
        if not folder.spec_file.is_file():
            raise InputError(
                "Not a run folder", f"There is no run.yaml in {folder.path}.", "`finetune-tui runs` lists your runs."
            )
        return folder

    @property
    def spec_file(self) -> Path:
        return self.path / "run.yaml"

    def accelerate_file(self, machine_rank: int = 0) -> Path:
        return self.path / (f"accelerate-{machine_rank}.yaml" if machine_rank else "accelerate.yaml")

    def launch_script(self, machine_rank: int) -> Path:
        return self.path / f"launch-{machine_rank}.sh"

    @property
    def deepspeed_file(self) -> Path:
        return self.path / "deepspeed.json"

    @property
    def hang_marker(self) -> Path:
        """Left by a rank whose first exchange with the others never ended."""
        return self.control_dir / "first-exchange-hung"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def plan_file(self) -> Path:
        return self.path / "plan.json"

    @property
    def eval_file(self) -> Path:
        return self.path / "eval.json"

    @property
    def log_file(self) -> Path:
        return self.path / "engine.log"

    @property
    def control_dir(self) -> Path:
        return self.path / "control"

    @property
    def checkpoints_dir(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model_dir(self) -> Path:
        return self.path / "model"

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoints_dir / "best"

    def usable_checkpoints(self) -> list[str]:
        """Their names, the best and then the newest first."""
        return [path.name for path in (self.best_checkpoint, *reversed(self.checkpoints())) if path.is_dir()]

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        return sorted(self.checkpoints_dir.glob("step-*"))

    def read_spec(self) -> Spec:
        next_step = "Correct the file, or plan the run again."
        try:
            document = yaml.safe_load(self.spec_file.read_text(encoding="utf-8"))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read {self.spec_file}", summarise(error), next_step) from None
        if not isinstance(document, dict) or not isinstance(document.get("format_version"), int):
            raise InputError(f"Cannot read {self.spec_file}", "It has no format_version.", next_step)
        if (version := document.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                "This run comes from a newer release",
                f"Its format version is {version}, and this release reads up to {FORMAT_VERSION}.",
                "Upgrade finetune-tui.",
            )
        set_by_user = document.pop("set_by_user", None) or ()
        return Spec.from_keys(flatten(document), set_by_user)

    def replace_spec(self, spec: Spec) -> None:
        replace_text(self.spec_file, spec_to_yaml(spec, {}))

    def require_model(self, checkpoint: str | None = None) -> Path:
        """The folder of the result, or of a checkpoint given by its name or its step."""
        known = self.usable_checkpoints()
        if checkpoint is not None:
            name = f"step-{int(checkpoint):08}" if checkpoint.isdecimal() else checkpoint
            if name not in known:
                cause = f"The run has {', '.join(known) or 'none'}."
                raise InputError(f"There is no checkpoint '{checkpoint}'", cause, "Name one, or leave the option out.")
            return self.checkpoints_dir / name
        if not self.model_dir.is_dir():
            action = "wait for it with `finetune-tui watch" if self.is_live() else "train it with `finetune-tui resume"
            raise InputError(
                "This run has no model yet",
                "A model is written when a run finishes or is stopped.",
                f"First {action} {self.path}`." + "".join(f" Or chat with --checkpoint {name}." for name in known[:1]),
            )
        return self.model_dir

    def emit(self, event: Event) -> None:
        append_event(self.events_file, event)

    def request(self, what: ControlRequest) -> None:
        (self.control_dir / what).touch()

    def has_request(self, what: ControlRequest) -> bool:
        return (self.control_dir / what).exists()

    def take_request(self, what: ControlRequest) -> bool:
        if was_there := self.has_request(what):
            (self.control_dir / what).unlink(missing_ok=True)
        return was_there

    def request_stop(self) -> None:
        self.request("stop")

    def stop_requested(self) -> bool:
        return self.has_request("stop")

    def clear_requests(self) -> None:
        for name in (*get_args(ControlRequest), "retreat"):
            (self.control_dir / name).unlink(missing_ok=True)

    def request_oom_fallback(self, retreat: OomFallback) -> None:
        """A link is made in one step, so the supervisor never reads half a request from a rank that was killed."""
        with contextlib.suppress(FileExistsError):  # Another rank has asked for the same.
            (self.control_dir / "retreat").symlink_to(retreat.model_dump_json())

    def take_oom_fallback(self) -> OomFallback | None:
        if not (link := self.control_dir / "retreat").is_symlink():
            return None
        retreat = OomFallback.model_validate_json(str(link.readlink()))
        link.unlink()
        return retreat

    def apply_oom_fallback(self, retreat: OomFallback) -> Spec:
        self.replace_spec(spec := self.read_spec().replace({retreat.key: retreat.value}))
        return spec

    def hold_reserve(self) -> None:
        """Space that is given up when a run fails, so that on a full disk it can still say why."""
        (self.control_dir / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))

    def release_reserve(self) -> None:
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
        return InputError(
            "This run is already training",
            f"An engine is writing to {self.path}.",
            f"Follow it with `finetune-tui watch {self.path}`.",
        )

    def is_live(self) -> bool:
        for path in self.control_dir.glob("*.lock"):
            with path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
        return False
