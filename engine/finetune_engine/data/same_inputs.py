"""Checks that the model and the data which a run is pointed at are those that it was trained with."""

from collections.abc import Collection

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import NOTE_FILE, ResultNote, RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.eval_cases import is_saved_copy_of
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
    _, data = load_data(spec, progress, folder)
    is_other_eval_data = folder.held_out_dir.exists() and not is_saved_copy_of(folder, data)
    if "eval_data" in keys and (is_other_eval_data or folder.read_spec().eval_data is None):
        cause = f"The run was not evaluated on {spec.eval_data}."
        raise InputError("That is other data", cause, "To test the model on it, use `eval --data`.")
    if note.data_fingerprint not in (None, data.fingerprint):
        cause = f"{', '.join(spec.source_paths)} gives other examples than the run was trained on."
        next_step = f"Point the run at its own data. To train it on this, start a new run with --model {folder.path}."
        raise InputError("That is other data", cause, next_step)
