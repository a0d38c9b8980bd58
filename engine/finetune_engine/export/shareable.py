"""Which of a model folder's files may leave this box, and in what form."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from finetune_engine.contract.errors import redact
from finetune_engine.export.result import files_in

_SETTINGS = ("config.json", "adapter_config.json", "generation_config.json", "tokenizer_config.json", "finetune.json")
_AS_THEY_ARE = (
    *("*.safetensors", "*.safetensors.index.json", "*.jinja", "*.model", "*.tiktoken", "tekken.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")
_ABSOLUTE_PATH = re.compile(r"~?/[^/\n]+/[^\n]*")


def shareable_files(source: Path, scratch: Path) -> tuple[dict[str, Path], list[str]]:
    """The model's own files by name, and the names of all others. Cleaned copies are put in `scratch`."""
    chosen, left_out = {}, []
    for name, path in sorted(files_in(source).items()):
        if name in _SETTINGS:
            chosen[name] = _cleaned(path, scratch / name)
        elif any(fnmatch(name, pattern) for pattern in (*_AS_THEY_ARE, *_CODE)):
            chosen[name] = path
        elif name != "README.md":
            left_out.append(name)
    return chosen, left_out


def _cleaned(path: Path, copy: Path) -> Path:
    settings = json.loads(path.read_bytes())
    if (cleaned := _without_private(settings)) == settings:
        return path
    copy.write_text(json.dumps(cleaned, indent=2) + "\n")
    return copy


def _without_private(value: Any) -> Any:
    """Libraries note where a model was loaded from, and with which arguments."""
    if not isinstance(value, dict):
        return value
    return {key: _without_private(inner) for key, inner in value.items() if not _is_private(inner)}


def _is_private(value: Any) -> bool:
    return isinstance(value, str) and (redact(value) != value or _ABSOLUTE_PATH.fullmatch(value) is not None)
