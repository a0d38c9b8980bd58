"""A model's files on this disk: the folder that the user named, or a download from the Hub."""

import contextlib
import difflib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
import yaml
from huggingface_hub import constants, hf_hub_download, metadata_load, snapshot_download
from huggingface_hub import errors as hub
from tqdm import tqdm

from finetune_engine.contract.errors import GatedModelError, InputError, summarise
from finetune_engine.contract.presets import catalogue
from finetune_engine.contract.reports import no_weights
from finetune_engine.contract.result_note import ResultNote
from finetune_engine.contract.spec import Spec
from finetune_engine.util.disk import checksum
from finetune_engine.util.locations import cache_dir, expand_home
from finetune_engine.util.progress import Progress

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
# Tried in turn, since many repositories hold their weights in several formats.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    revision: str | None
    """The Hub commit; None for a folder."""


def fetch_config(spec: Spec) -> ModelFiles:
    """Locate config.json, and with it the commit that every later download is pinned to."""
    folder = expand_home(spec.model)
    if folder.exists() or spec.model.startswith(("/", ".", "~")):
        if not (folder / "config.json").is_file():
            raise _not_a_model_folder(folder)
        return ModelFiles(folder.resolve(), None)
    try:
        snapshot = Path(hf_hub_download(spec.model, "config.json", revision=spec.revision)).parent
    except (OSError, ValueError) as error:
        raise _explain(spec, error) from None
    return ModelFiles(snapshot, snapshot.name)


def fetch_tokenizer(spec: Spec, progress: Progress) -> ModelFiles:
    files = fetch_config(spec)
    patterns = _SMALL_FILES + ["*.py"] * spec.trust_remote_code
    _download(spec, files, patterns, "Fetching the tokenizer", progress)
    return files


def fetch_weights(spec: Spec, progress: Progress) -> ModelFiles:
    files = fetch_tokenizer(spec, progress)
    for pattern in _WEIGHT_FILES:
        _download(spec, files, [pattern], "Downloading the model", progress)
        if any(files.path.glob(pattern)):
            return files
    raise no_weights(spec.model)


def has_weights(files: ModelFiles) -> bool:
    return any(any(files.path.glob(pattern)) for pattern in _WEIGHT_FILES)


def fetch_license(spec: Spec, files: ModelFiles) -> str | None:
    """As the model card's front matter names it."""
    try:
        card = hf_hub_download(spec.model, "README.md", revision=files.revision) if files.revision else None
        about = metadata_load(card or files.path / "README.md") or {}
    except (OSError, ValueError, yaml.YAMLError):
        return None
    named = about.get("license_name") or about.get("license")
    return (", ".join(map(str, named)) if isinstance(named, list) else str(named)) if named else None


def fingerprint(files: ModelFiles) -> str:
    """Changes whenever the weights or the config do. A folder is read through only when its files' dates are new."""
    if files.revision:
        return files.revision
    paths = sorted(path for pattern in ("config.json", *_WEIGHT_FILES) for path in files.path.glob(pattern))
    seen = repr([(path, path.stat().st_size, path.stat().st_ctime_ns) for path in paths])
    note = cache_dir() / "models" / xxhash.xxh3_128_hexdigest(seen.encode())
    if not (note.exists() and (digest := note.read_text())):
        digest = xxhash.xxh3_128_hexdigest("".join(map(checksum, paths)).encode())
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest


def check_base(note: ResultNote, spec: Spec) -> None:
    """On another base, an adapter would load and be silently wrong. A Hub base is pinned by its commit."""
    if not spec.revision and note.base_fingerprint not in (None, fingerprint(fetch_config(spec))):
        cause = f"{spec.model} no longer holds the weights that this run was trained on."
        raise InputError("The base model has changed", cause, "Put them back, or train again.")


def _download(spec: Spec, files: ModelFiles, patterns: list[str], activity: str, progress: Progress) -> None:
    if files.revision is None:
        return

    class ByteCounter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if self.unit == "B" and self.total and self.n:
                progress(activity, min(1.0, self.n / self.total))

    try:
        snapshot_download(
            spec.model, revision=files.revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=ByteCounter
        )
    except (OSError, ValueError) as error:
        raise _explain(spec, error) from None


def _not_a_model_folder(folder: Path) -> InputError:
    if (folder / "adapter_config.json").is_file():
        return InputError("Not a base model", f"{folder} holds an adapter.", "Give the model that it was trained on.")
    cause = f"There is no config.json in {folder}." if folder.is_dir() else f"There is no folder {folder}."
    return InputError("Model not found", cause, "Give a folder saved by transformers, or a Hub id.")


def _explain(spec: Spec, error: Exception) -> InputError:
    # A refusal may come wrapped in "not in the cache", so the HTTP error is looked for behind it too.
    answer = next((e for e in (error, error.__cause__) if isinstance(e, hub.HfHubHTTPError)), None)
    if isinstance(answer, hub.GatedRepoError):
        return GatedModelError(
            "The model is gated",
            f"{spec.model} is only for accounts that have accepted its licence.",
            f"Accept it at https://huggingface.co/{spec.model}, then run `hf auth login` or set HF_TOKEN.",
        )
    if isinstance(answer, hub.RevisionNotFoundError):
        return InputError(
            "Revision not found", f"{spec.model} has no revision '{spec.revision}'.", "Correct or unset `revision`."
        )
    if isinstance(answer, hub.RemoteEntryNotFoundError):
        return InputError(
            "Not a transformers model",
            f"{spec.model} has no config.json.",
            "Choose the original model, not a GGUF file or an adapter.",
        )
    if isinstance(error, hub.HFValidationError) or (answer and answer.response.status_code in (401, 403, 404)):
        near = difflib.get_close_matches(spec.model, [m.name for m in catalogue() if m.name != spec.model], 1, 0.75)
        return InputError(
            "Model not found",
            f"'{spec.model}' is neither a folder nor a Hub model that you can read."
            + "".join(f" Did you mean {name}?" for name in near),
            "Check the spelling (owner/name). For a private model, run `hf auth login` or set HF_TOKEN.",
        )
    if constants.HF_HUB_OFFLINE:
        cause = f"HF_HUB_OFFLINE is set, and {spec.model} is not in the cache."
        return InputError("The model is not available offline", cause, "Unset it, or give a local folder.")
    return InputError(
        f"Cannot download {spec.model}",
        summarise(error),
        "Check the connection and the free disk space (on Kaggle, switch Internet on), or give a local folder.",
    )
