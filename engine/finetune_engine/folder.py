"""The run folder: the only interface between the engine and the front ends."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, Self

import yaml

from finetune_engine.errors import InputError, summarise
from finetune_engine.events import Event, append_event
from finetune_engine.locations import expand_home
from finetune_engine.spec import Spec, flatten

FORMAT_VERSION = 1

Holder = Literal["supervisor", "engine"]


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

    def accelerate_file(self, machine: int = 0) -> Path:
        return self.path / (f"accelerate-{machine}.yaml" if machine else "accelerate.yaml")

    def launch_script(self, machine: int) -> Path:
        return self.path / f"launch-{machine}.sh"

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
        staged = staging_path(self.spec_file)
        staged.write_text(spec_to_yaml(spec, {}), encoding="utf-8")
        _sync(staged)
        staged.replace(self.spec_file)

    def require_model(self) -> None:
        if not self.model_dir.is_dir():
            action = "wait for it with `finetune-tui watch" if self.is_live() else "train it with `finetune-tui resume"
            raise InputError(
                "This run has no model yet",
                "A model is written when a run finishes or is stopped.",
                f"First {action} {self.path}`.",
            )

    def emit(self, event: Event) -> None:
        append_event(self.events_file, event)

    def request_stop(self) -> None:
        (self.control_dir / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.control_dir / "stop").exists()

    def clear_requests(self) -> None:
        (self.control_dir / "stop").unlink(missing_ok=True)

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


def staging_path(target: Path) -> Path:
    """Where a folder is put together before `publish` gives it its name."""
    return target.with_name(f".{target.name}.partial")


def publish(target: Path) -> None:
    """Give the staged folder its name, so that it is whole or absent even after a power loss."""
    staged, replaced = staging_path(target), target.with_name(f".{target.name}.replaced")
    for path in (*staged.rglob("*"), staged):
        _sync(path)
    shutil.rmtree(replaced, ignore_errors=True)
    if target.exists():
        target.rename(replaced)
    staged.rename(target)
    _sync(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)


@contextlib.contextmanager
def written_whole(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds."""
    staged = staging_path(target)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        yield staged
        publish(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
