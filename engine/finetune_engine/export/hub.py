"""Uploads a run's model to the Hugging Face Hub in one commit, without the local paths and tokens in its configs."""

import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from pydantic import JsonValue

from finetune_engine.contract.errors import FinetuneError, InputError, redact, summarise
from finetune_engine.contract.export import ExportReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.export import destination
from finetune_engine.export.base_files import MODEL_FILES, write_prompting
from finetune_engine.export.check import check_export
from finetune_engine.export.check.in_transformers import InTransformers
from finetune_engine.export.destination import files_in
from finetune_engine.export.merged import MergedModel
from finetune_engine.export.trained_model import TrainedModel
from finetune_engine.model.card import is_local, write_card
from finetune_engine.util.progress import Progress

_HOW_TO_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."

_CONFIG_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "finetune.json",
)
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json")
_REMOTE_CODE_FILES = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
_ABSOLUTE_PATH = re.compile(r"~?/[^/\n]+/[^\n]*")


def export_to_hub(folder: RunFolder, repo: str, public: bool, check_seconds: float, progress: Progress) -> ExportReport:
    """Upload the adapter if its base is on the Hub, and otherwise the merged model."""
    spec = folder.read_spec()
    notices = check_upload(repo, public, progress)

    is_merged = spec.method == "full" or is_local(spec.model)
    model = MergedModel(TrainedModel(folder, progress)) if is_merged else None
    size = model.weight_bytes if model else destination.total_bytes(files_in(folder.model_dir))
    with destination.scratch_folder(folder.path, size) as scratch:
        source = scratch / "model"
        if model:
            source.mkdir()
            model.write(source, progress)
            notices += model.notices
            if spec.method != "full":
                notices.append("The adapter's base is a folder on this machine, so the merged model was uploaded.")
        else:
            copy_adapter(folder, source)
        check = check_export(folder, InTransformers(source, folder), check_seconds, progress)
        files, left_out = shareable_files(source, scratch)
        if left_out:
            notices.append(f"These are not part of the model, and were not uploaded: {', '.join(left_out)}.")
        files["README.md"] = source / "README.md"
        url = upload(repo, files, public, progress)
        next_step = f"Load it with {'transformers' if model else 'peft'}, as its model card shows."
        return destination.report("hub", url, files, check, notices, next_step)


def check_upload(repo: str, public: bool, progress: Progress) -> list[str]:
    """Return notices about the repository, or raise an error if the model could not go there."""
    _check_name(repo)
    if not get_token():
        raise InputError("Not logged in to the Hub", "No access token was found.", _HOW_TO_LOG_IN)
    progress("Asking the Hub", None)
    return _check_repository(HfApi(), repo, public)


def copy_adapter(folder: RunFolder, target: Path) -> None:
    """Write the run's adapter as it is uploaded, with the prompting of any other export."""
    for name, path in files_in(folder.model_dir).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / name)  # The copy must be writable, even if the run is not.
    write_prompting(folder, target)
    write_card(folder, target, "adapter")


def _check_name(repo: str) -> None:
    next_step = "Write it as owner/name, in letters, digits, '-', '_' and '.'."
    if repo.count("/") != 1:
        raise InputError("Not a Hub repository's name", f"'{repo}' is not of the form owner/name.", next_step)
    try:
        validate_repo_id(repo)
    except hub_errors.HFValidationError as error:
        raise InputError("Not a Hub repository's name", summarise(error), next_step) from None


def _check_repository(api: HfApi, repo: str, public: bool) -> list[str]:
    """Return notices about the repository. Raise if it holds files, or if it is public and the upload is private."""
    try:
        api.whoami()
        existing = api.model_info(repo)
    except Exception as error:  # The HTTP library's own errors share no base class with the Hub's.
        if isinstance(error, hub_errors.RepositoryNotFoundError) and not isinstance(error, hub_errors.GatedRepoError):
            return []
        raise _upload_error(error, repo, InputError) from None
    if not (existing.private or public):
        raise InputError(
            "The repository is public",
            f"{repo} exists and anyone can read it, while this upload is private.",
            "Choose another name, or add --public.",
        )
    if any(file.rfilename != ".gitattributes" for file in existing.siblings or []):
        cause = f"{repo} already holds files."
        raise InputError("The destination is in use", cause, "Choose another name; an export overwrites nothing.")
    if public and existing.private:
        return [f"{repo} was private already, and stays so until you change that on the Hub."]
    return []


def upload(repo: str, files: dict[str, Path], public: bool, progress: Progress) -> str:
    """Create the repository if need be, commit the files, and return its URL."""
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
    except Exception as error:
        raise _upload_error(error, repo, InputError) from None
    _check_repository(api, repo, public)  # The repository may have changed during the merge.
    progress("Uploading", None)
    try:
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        api.create_commit(repo, additions, commit_message="Add the fine-tuned model")
    except Exception as error:
        raise _upload_error(error, repo, FinetuneError) from None
    return str(url)


def _upload_error(error: Exception, repo: str, error_type: type[FinetuneError]) -> FinetuneError:
    """Return the error to show the user for one that the Hub's client raised."""
    if not isinstance(error, hub_errors.HfHubHTTPError):
        next_step = "Check the connection, then export again."
    elif (status := error.response.status_code) in (401, 403):
        return error_type("The Hub refused", f"The token is not valid, or may not write to {repo}.", _HOW_TO_LOG_IN)
    elif status == 429 or status >= 500:
        next_step = "The Hub is busy or down. Wait a few minutes, then export again."
    else:
        next_step = "Correct what the Hub's message names, then export again."
    return error_type(f"Cannot upload to {repo}", summarise(error), next_step)


def shareable_files(source: Path, scratch: Path) -> tuple[dict[str, Path], list[str]]:
    """Return the files to upload by name, and the names of those left out. Cleaned copies are put in `scratch`."""
    chosen = {}
    left_out = []
    for name, path in sorted(files_in(source).items()):
        if name in _CONFIG_FILES:
            chosen[name] = _cleaned_config(path, scratch / name)
        elif any(fnmatch(name, pattern) for pattern in (*_WEIGHT_FILES, *MODEL_FILES, *_REMOTE_CODE_FILES)):
            chosen[name] = path
        elif name != "README.md":  # The upload gets a new card.
            left_out.append(name)
    return chosen, left_out


def _cleaned_config(path: Path, copy: Path) -> Path:
    """Return `path` if it holds nothing private, or else `copy`, after writing the cleaned config there."""
    config = json.loads(path.read_bytes())
    if (cleaned := _without_private_values(config)) == config:
        return path
    copy.write_text(json.dumps(cleaned, indent=2) + "\n")
    return copy


def _without_private_values(value: JsonValue) -> JsonValue:
    """Drop paths and tokens at any depth. Libraries record where a model was loaded from, and with which arguments."""
    if not isinstance(value, dict):
        return value
    return {key: _without_private_values(inner) for key, inner in value.items() if not _is_private(inner)}


def _is_private(value: JsonValue) -> bool:
    return isinstance(value, str) and (redact(value) != value or _ABSOLUTE_PATH.fullmatch(value) is not None)
