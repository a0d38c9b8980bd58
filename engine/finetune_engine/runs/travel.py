"""A run that has moved: pointing it at its inputs, and copying it off storage that cannot be written to."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.events import Notice
from finetune_engine.contract.input_paths import INPUT_KEYS
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.contract.spec_file import read_spec_file
from finetune_engine.runs.create import absolute, check_unused
from finetune_engine.util.disk import atomic_dir
from finetune_engine.util.progress import Progress
from finetune_engine.worker.client import Worker


def located_spec(folder: RunFolder, paths: Mapping[str, str], worker: Worker, progress: Progress) -> Spec:
    """Return the run's spec with these new paths, once they have proved to hold the same model and data."""
    spec = folder.read_spec()
    if not paths:
        return spec
    changes: dict[str, object] = {key: absolute(path) for key, path in paths.items()}
    if "data" in paths and len(spec.source_paths) > 1:
        changes["data"] = [absolute(path) for path in paths["data"].split(",")]
    moved = spec.replace(changes)
    worker.check_same_inputs(folder, moved, list(paths), progress)
    return moved


def record_locations(folder: RunFolder, spec: Spec) -> None:
    """Write the inputs' paths to run.yaml if they differ from those there, with a notice of each."""
    written = read_spec_file(folder.spec_file)
    if not (moved := [key for key in INPUT_KEYS if getattr(written, key) != getattr(spec, key)]):
        return
    if folder.is_live():
        raise folder.already_running()
    if folder.is_read_only():
        raise InputError("This run cannot be changed", f"{folder.path} is read-only.", "Copy it, and use the copy.")
    try:
        folder.replace_spec(spec)
        for key in moved:
            place = ", ".join(spec.source_paths) if key == "data" else getattr(spec, key)
            folder.emit(Notice(message=f"The run's {key} is now at {place}."))
    except OSError as error:
        raise folder.unwritable(error) from None


def writable_copy(folder: RunFolder, progress: Progress) -> RunFolder:
    """Copy a read-only run to ./runs, without the model so far, which its checkpoints supersede."""
    copy = RunFolder.at(Path("runs", folder.path.name))
    check_unused(copy)
    left_out = {folder.control_dir, *([folder.model_dir] if folder.checkpoints() else [])}
    files = [path for path in folder.path.rglob("*") if path.is_file() and left_out.isdisjoint(path.parents)]
    try:
        with atomic_dir(copy.path) as staged:
            (staged / folder.control_dir.name).mkdir()
            for done, file in enumerate(files):
                progress("Copying the run to a folder that can be written to", done / len(files))
                target = staged / file.relative_to(folder.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)  # Its permissions are left behind.
    except OSError as error:
        raise copy.unwritable(error) from None
    copy.emit(Notice(message=f"{folder.path} is read-only, so the run goes on in {copy.path}."))
    return copy
