"""Checks that the model and the data which a run is pointed at are those that it was trained with."""

from collections.abc import Collection

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import NOTE_FILE, ResultNote, RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.loading import load_data
from finetune_engine.model.files import fetch_config, fingerprint
from finetune_engine.util.progress import Progress


def check_same_inputs(folder: RunFolder, spec: Spec, keys: Collection[str], progress: Progress) -> None:
    """Raise an error unless these keys of the spec name what the run has learnt from, if it has learnt anything."""
    saved = [path for path in (folder.model_dir, *folder.checkpoints()) if (path / NOTE_FILE).exists()]
    note = ResultNote.read(saved[0]) if saved else ResultNote(step=0, data_format="")
    if "model" in keys and note.base_fingerprint not in (None, fingerprint(fetch_config(spec))):
        cause = f"{spec.model} holds other weights than the run was trained on."
        raise InputError("That is another base model", cause, "Point the run at its own base, or start a new run.")
    if {"data", "eval_data"}.isdisjoint(keys):
        return
    folder.require_inputs(spec, "model")
    if note.data_fingerprint not in (None, load_data(spec, progress, folder)[1].fingerprint):
        cause = f"{', '.join(spec.source_paths)} gives other examples than the run was trained on."
        next_step = f"Point the run at its own data. To train it on this, start a new run with --model {folder.path}."
        raise InputError("That is other data", cause, next_step)
