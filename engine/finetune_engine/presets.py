"""The catalogue and the demo, read from the data files in `finetune_presets`."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import finetune_presets

_FOLDER = Path(finetune_presets.__file__).parent


class CatalogueModel(BaseModel):
    name: str
    size: str
    note: str
    default_with_gpu: bool = False


def catalogue() -> list[CatalogueModel]:
    return [CatalogueModel.model_validate(entry) for entry in _read("catalogue.toml")["models"]]


def default_model(has_gpu: bool) -> str:
    return next(model.name for model in catalogue() if model.default_with_gpu == has_gpu)


def demo_settings() -> dict[str, Any]:
    settings = _read("demo.toml")
    return settings | {"data": str(_FOLDER / settings["data"])}


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((_FOLDER / name).read_text(encoding="utf-8"))
