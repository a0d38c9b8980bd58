"""Selects the files of a model folder that may be uploaded, and removes local paths and tokens from its configs."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path

from pydantic import JsonValue

from finetune_engine.contract.errors import redact
from finetune_engine.export.base_files import MODEL_FILES
from finetune_engine.export.result import files_in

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
