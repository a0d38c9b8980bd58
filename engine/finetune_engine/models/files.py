"""A model's files on this disk: the folder that the user named, or a download from the Hub."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download, snapshot_download
from tqdm import tqdm

from finetune_engine.errors import InputError, summarise
from finetune_engine.locations import expand_home
from finetune_engine.protocol import Progress
from finetune_engine.reports import no_weights
from finetune_engine.spec import Spec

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


def lacks_weights(files: ModelFiles) -> bool:
    """Whether this is a folder that is enough to plan with, but not to train."""
    return files.revision is None and not any(any(files.path.glob(pattern)) for pattern in _WEIGHT_FILES)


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
        return InputError(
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
        return InputError(
            "Model not found",
            f"'{spec.model}' is neither a folder nor a Hub model that you can read.",
            "Check the spelling (owner/name). For a private model, run `hf auth login` or set HF_TOKEN.",
        )
    return InputError(
        f"Cannot download {spec.model}",
        summarise(error),
        "Check the connection and the free disk space (on Kaggle, switch Internet on), or give a local folder.",
    )
