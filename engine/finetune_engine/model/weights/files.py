"""Finds a model's files on this disk, in the folder that the user named or in a download from the Hub."""

import contextlib
import difflib
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import xxhash
from huggingface_hub import constants, hf_hub_download, metadata_load, snapshot_download
from huggingface_hub import errors as hub
from tqdm import tqdm

from finetune_engine.contract.errors import FinetuneError, GatedModelError, InputError, summarise
from finetune_engine.contract.presets import catalogue
from finetune_engine.contract.reports import no_weights
from finetune_engine.contract.run_folder import ModelMetadata
from finetune_engine.contract.spec import Spec
from finetune_engine.util.disk import checksum
from finetune_engine.util.locations import cache_dir, expand_home
from finetune_engine.util.progress import Progress

NAMED_TEMPLATES_DIR = "additional_chat_templates"
"""transformers keeps a model's other chat templates in this folder, such as `tool_use.jinja`."""

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*", "USE_POLICY*"]
# Tried in turn, since many repositories hold their weights in several formats.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]


@dataclass(frozen=True)
class ModelFiles:
    """The local folder that holds a model's files, or as many of them as have been fetched."""

    path: Path
    revision: str | None
    """The Hub commit, or None if the user named a folder."""


def fetch_config(spec: Spec) -> ModelFiles:
    """Locate config.json, and with it the commit that every later download is pinned to."""
    folder = expand_home(spec.model)
    if folder.exists() or spec.model.startswith(("/", ".", "~")):
        if not (folder / "config.json").is_file():
            raise _not_a_model_folder(folder)
        return ModelFiles(folder.resolve(), None)
    with _explaining_download_errors(spec):
        snapshot = Path(hf_hub_download(spec.model, "config.json", revision=spec.revision)).parent
    return ModelFiles(snapshot, snapshot.name)


def fetch_tokenizer(spec: Spec, progress: Progress) -> ModelFiles:
    """Fetch all of the model but its weights."""
    files = fetch_config(spec)
    patterns = [*_SMALL_FILES, "*.py"] if spec.trust_remote_code else _SMALL_FILES
    _download(spec, files, patterns, "Fetching the tokenizer", progress)
    _download(spec, files, ["*.jinja"], "Fetching the tokenizer", progress, f"{NAMED_TEMPLATES_DIR}/")
    return files


def fetch_weights(spec: Spec, progress: Progress) -> ModelFiles:
    """Fetch the whole model, with its weights in one format only."""
    files = fetch_tokenizer(spec, progress)
    for pattern in _WEIGHT_FILES:
        _download(spec, files, [pattern], "Downloading the model", progress)
        if any(files.path.glob(pattern)):
            return files
    raise no_weights(spec.model)


def fetch_file(spec: Spec, files: ModelFiles, name: str) -> None:
    """Fetch one file of a model on the Hub, which may lie in a folder."""
    if files.revision:
        with _explaining_download_errors(spec):
            hf_hub_download(spec.model, name, revision=files.revision)


def has_weights(files: ModelFiles) -> bool:
    return any(any(files.path.glob(pattern)) for pattern in _WEIGHT_FILES)


def fetch_license(spec: Spec, files: ModelFiles) -> str | None:
    """Return the licence that the model card's front matter names, if there is one."""
    try:
        card = hf_hub_download(spec.model, "README.md", revision=files.revision) if files.revision else None
        metadata = metadata_load(card or files.path / "README.md") or {}
    except Exception:  # The card is missing, is damaged or did not arrive, and a run can do without it.
        return None
    licence = metadata.get("license_name") or metadata.get("license")
    if not licence:
        return None
    return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence)


def fingerprint(files: ModelFiles) -> str:
    """Return a value that changes whenever the weights or the config do.

    Hashing a folder is slow, so its result is cached until the size or the change time of one of its files differs.
    """
    if files.revision:
        return files.revision
    paths = sorted(path for pattern in ("config.json", *_WEIGHT_FILES) for path in files.path.glob(pattern))
    cache_key = repr([(path, path.stat().st_size, path.stat().st_ctime_ns) for path in paths])
    cache_file = cache_dir() / "models" / xxhash.xxh3_128_hexdigest(cache_key.encode())
    if cache_file.exists() and (cached := cache_file.read_text()):
        return cached
    digest = xxhash.xxh3_128_hexdigest("".join(map(checksum, paths)).encode())
    with contextlib.suppress(OSError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(digest)
    return digest


def check_base(note: ModelMetadata, spec: Spec) -> None:
    """Raise if a local base model has changed since training, as an adapter would load on it and be silently wrong.

    A base from the Hub needs no check, because it is pinned by its commit.
    """
    if not spec.revision and note.base_fingerprint not in (None, fingerprint(fetch_config(spec))):
        cause = f"{spec.model} no longer holds the weights that this run was trained on."
        raise InputError("The base model has changed", cause, "Put them back, or train again.")


def _download(
    spec: Spec, files: ModelFiles, patterns: list[str], activity: str, progress: Progress, prefix: str = ""
) -> None:
    """Download the files that match `patterns`, at the top or under the folder `prefix`, unless the model is local."""
    if files.revision is None:
        return

    class ProgressBar(tqdm):  # type: ignore[misc]
        """A progress bar that prints nothing, and reports the downloaded bytes to `progress` instead."""

        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: object, **options: object) -> None:
            if not has_ended.is_set() and self.unit == "B" and self.total and self.n:
                progress(activity, min(1.0, self.n / self.total))

    # The bars outlive the download, and tqdm's monitor thread and the garbage collector draw them again.
    has_ended = threading.Event()
    with _explaining_download_errors(spec), contextlib.ExitStack() as stack:
        stack.callback(has_ended.set)
        snapshot_download(
            spec.model,
            revision=files.revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            ignore_patterns=f"{prefix}*/*",
            tqdm_class=ProgressBar,
        )


@contextlib.contextmanager
def _explaining_download_errors(spec: Spec) -> Iterator[None]:
    try:
        yield
    except FinetuneError:  # The progress callback raises one to cancel.
        raise
    except Exception as error:  # The errors of httpx, httpx2 and hf_xet share no base class with the Hub's.
        raise _download_error(spec, error) from None


def _not_a_model_folder(folder: Path) -> InputError:
    if (folder / "adapter_config.json").is_file():
        next_step = "Give the model that it was trained on or, to train it further, the folder of its run."
        return InputError("Not a base model", f"{folder} holds an adapter.", next_step)
    cause = f"There is no config.json in {folder}." if folder.is_dir() else f"There is no folder {folder}."
    return InputError("Model not found", cause, "Give a folder saved by transformers, or a Hub id.")


def _download_error(spec: Spec, error: Exception) -> InputError:
    """Return the error to show the user for one that the Hub's client raised."""
    # The client may wrap an HTTP error in "not in the cache", so the cause is looked at too.
    http_error = next((e for e in (error, error.__cause__) if isinstance(e, hub.HfHubHTTPError)), None)
    if isinstance(http_error, hub.GatedRepoError):
        return GatedModelError(
            "The model is gated",
            f"{spec.model} is only for accounts that have accepted its licence.",
            f"Accept it at https://huggingface.co/{spec.model}, then run `hf auth login` or set HF_TOKEN.",
        )
    if isinstance(http_error, hub.RevisionNotFoundError):
        return InputError(
            "Revision not found", f"{spec.model} has no revision '{spec.revision}'.", "Correct or unset `revision`."
        )
    if isinstance(http_error, hub.RemoteEntryNotFoundError):
        return InputError(
            "Not a transformers model",
            f"{spec.model} has no config.json.",
            "Choose the original model, not a GGUF file or an adapter.",
        )
    status = http_error and http_error.response.status_code
    if status == 403:
        return InputError(
            "The Hub refused access",
            f"The request for {spec.model} was answered with 403 Forbidden.",
            "Check that your token may read it (`hf auth login` or HF_TOKEN), and that no proxy or mirror blocks it. "
            "Or give a local folder.",
        )
    if isinstance(error, hub.HFValidationError) or status in (401, 404):
        known_names = [model.name for model in catalogue()]
        close_names = difflib.get_close_matches(spec.model, known_names, n=1, cutoff=0.75)
        suggestion = f" Did you mean {close_names[0]}?" if close_names and spec.model not in known_names else ""
        return InputError(
            "Model not found",
            f"'{spec.model}' is neither a folder nor a Hub model that you can read.{suggestion}",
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


def log_in(token: str) -> None:
    """Check a token and store it, only where huggingface_hub does. Raise if it is rejected or would be overridden."""
    try:
        huggingface_hub.login(token.strip(), add_to_git_credential=False, skip_if_logged_in=False)
    except Exception:  # The HTTP library has errors of its own. The message is left out, in case it quotes the token.
        next_step = "Copy a read token from the Hub's settings, and check the connection."
        raise InputError("The token was not accepted", "The Hub refused it, or did not answer.", next_step) from None
    if huggingface_hub.get_token() != token.strip():
        raise InputError(
            "HF_TOKEN is set", "It overrides the token that was just stored.", "Unset it, and start again."
        )
