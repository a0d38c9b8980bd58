"""Checkpoints: which are kept, and what each must match. The `Updater` writes and reads their tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from finetune_engine.contract.errors import FinetuneError, InputError
from finetune_engine.contract.result_note import ResultNote
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import LEARNING_KEYS, Spec
from finetune_engine.data.prepare import RunData
from finetune_engine.model.files import fetch_config, fingerprint
from finetune_engine.model.shards import open_shards, write_shard
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.optimizer import Updater
from finetune_engine.train.scaler import LossScaler
from finetune_engine.util.disk import checksum, remove_atomically
from finetune_engine.util.locations import free_bytes
from finetune_engine.util.units import MIB, format_bytes

_STATE = "state.json"
_SPARE_BYTES = MIB


class Position(BaseModel):
    """With the spec, `step` fixes the schedule, the place in the data and every random draw."""

    step: int = 0
    scaler: LossScaler
    held_out_losses: dict[int, float] = {}
    learnt_from: dict[str, Any]
    """The fingerprints of the data and the base model, and the settings that must not change under a run."""
    checksums: dict[str, str] = {}

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        try:
            return cls.model_validate_json((checkpoint / _STATE).read_bytes())
        except (OSError, ValueError):
            return None


def learnt_from(spec: Spec, data: RunData) -> dict[str, Any]:
    settings, sources = spec.by_key(), {"the data": data.fingerprint, "the base model": fingerprint(fetch_config(spec))}
    if spec.early_stopping:  # It decides when the run ends, and what its result is.
        sources["the held-out data"] = data.held_out_fingerprint
    return sources | {key: settings[key] for key in LEARNING_KEYS}


def check_unchanged(folder: RunFolder, now: dict[str, Any]) -> None:
    saved = next(filter(None, map(Position.read, reversed(folder.checkpoints()))), None)
    if saved and (changed := [key for key, value in saved.learnt_from.items() if now.get(key) != value]):
        raise InputError(
            "The run has changed since its checkpoint",
            f"These differ from what it was trained with: {', '.join(changed)}.",
            "Put them back as they were, or start a new run.",
        )


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    updater: Updater
    strategy: Strategy
    note: ResultNote
    kept: int

    def save(self, position: Position) -> Path:
        target, strategy = self.folder.checkpoints_dir / f"step-{position.step:08}", self.strategy
        with strategy.written_together(target) as staged:
            self.updater.save(staged, strategy.shard)
            self._seal(staged, position)
        for old in self.folder.checkpoints()[: -self.kept] if strategy.rank == 0 else []:
            remove_atomically(old)
        return target

    def save_best(self, position: Position) -> None:
        """Its weights alone, since it is for use and not for going on."""
        self.require_room(self.weight_bytes, "The best checkpoint")
        with self.strategy.written_together(self.folder.best_checkpoint) as staged:
            if self.strategy.shard is not None:
                write_shard(staged, "weights", self.strategy.shard, self.updater.parameters)
            self._seal(staged, position)

    def take_best(self) -> int | None:
        """Put its weights in place, and return its step."""
        if (position := self._whole(self.folder.best_checkpoint)) is None:
            return None
        with open_shards(self.folder.best_checkpoint, "weights") as weights:
            for name, parameter in self.updater.parameters.items():
                weights.read_into(name, parameter)
        return position.step

    def restore(self, notice: Callable[[str], None]) -> Position | None:
        """The last one that is whole."""
        for path in reversed(self.folder.checkpoints()):
            if position := self._whole(path):
                self.updater.load(path)
                return position
            notice(f"{path.name} is damaged, so the run goes on from before it.")
            if self.strategy.rank == 0:  # Set aside, so that it never counts as one of those kept.
                remove_atomically(aside := path.with_name(f"damaged-{path.name}"))
                path.rename(aside)
        return None

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.numel() * parameter.element_size() for parameter in self.updater.parameters.values())

    def require_room(self, size: int, what: str) -> None:
        """Checkpoints before the last give way first."""
        older = self.folder.checkpoints()[:-1] if self.strategy.rank == 0 else []
        while older and free_bytes(self.folder.path) < size + _SPARE_BYTES:
            remove_atomically(older.pop(0))
        if (free := self.strategy.gather(free_bytes(self.folder.path))[0]) < size + _SPARE_BYTES:
            raise disk_full(self.folder, f"{what} needs {format_bytes(size)}, and {format_bytes(free)} is free.")

    def _seal(self, staged: Path, position: Position) -> None:
        self.strategy.gather("written")
        names = sorted(str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file())
        checksums = self._checksums(staged, names)
        if self.strategy.rank == 0:
            self.note.model_copy(update={"step": position.step}).write(staged)
            (staged / _STATE).write_text(position.model_copy(update={"checksums": checksums}).model_dump_json())

    def _whole(self, path: Path) -> Position | None:
        position = self.strategy.gather(Position.read(path))[0]
        return position if position and self._checksums(path, list(position.checksums)) == position.checksums else None

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, str]:
        own = names[self.strategy.rank :: self.strategy.world_size]
        parts = self.strategy.gather({name: checksum(folder / name) for name in own if (folder / name).is_file()})
        return {name: value for part in parts for name, value in part.items()}


def disk_full(folder: RunFolder, cause: str) -> FinetuneError:
    intact = f" {saved[-1].name} is intact." if (saved := folder.checkpoints()) else ""
    next_step = f"Free some space or move the folder, then `finetune-tui resume {folder.path}`."
    return FinetuneError("The disk is full", cause + intact, next_step)
