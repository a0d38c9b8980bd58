"""Reads the catalogue, the recipes, the demo and the support table from the data files in `finetune_presets`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

import finetune_presets
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import StrategyName, flatten

_FOLDER = Path(finetune_presets.__file__).parent

SupportStatus = Literal["yes", "partly", "no", "refused"]


class CatalogueModel(BaseModel):
    """Describes a model that the wizard suggests. catalogue.toml explains `shape`."""

    name: str
    size: str
    note: str
    shape: tuple[int, int, int, int, int, int, int]
    is_tied: bool = False
    default_with_gpu: bool = False


class Recipe(BaseModel):
    """Holds the settings of a named preset, and the dataset that it uses unless it is given another."""

    about: str
    settings: dict[str, Any]
    default_data: dict[str, Any]
    """The keys that describe the recipe's own dataset. They are all dropped if the user gives other data."""

    def under(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the recipe's settings by dotted key, with the user's `overrides` on top."""
        settings = flatten(self.settings)
        if overrides.get("data", self.default_data["data"]) == self.default_data["data"]:
            data_settings = flatten(self.default_data)
            if any(key.startswith("columns.") for key in overrides):
                data_settings = {key: value for key, value in data_settings.items() if not key.startswith("columns.")}
            settings |= data_settings
        return settings | dict(overrides)


class HardwareSupport(BaseModel):
    """Says which strategies have run on one kind of device. support.toml explains the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    noun: str
    kind: Literal["cpu", "cuda", "hpu", "rocm"]
    match: str | None = None
    only_wsl: bool = False
    single: SupportStatus = "no"
    ddp: SupportStatus = "no"
    fsdp: SupportStatus = "no"
    zero2: SupportStatus = "no"
    machines: SupportStatus = "no"
    evidence: str

    def status_of(self, strategy: StrategyName) -> SupportStatus:
        return {"single": self.single, "ddp": self.ddp, "fsdp": self.fsdp, "zero2": self.zero2}[strategy]


class FeatureSupport(BaseModel):
    """Says whether a feature has run on the real service, program or device that it is for."""

    name: str
    status: SupportStatus
    evidence: str


class SupportTable(BaseModel):
    """Holds the whole of support.toml."""

    hardware: list[HardwareSupport]
    features: list[FeatureSupport]


@cache
def support_table() -> SupportTable:
    return SupportTable.model_validate(read_table("support.toml"))


def catalogue() -> list[CatalogueModel]:
    return [CatalogueModel.model_validate(entry) for entry in read_table("catalogue.toml")["models"]]


def default_model(has_gpu: bool) -> str:
    return next(model.name for model in catalogue() if model.default_with_gpu == has_gpu)


def recipes() -> dict[str, Recipe]:
    return {name: Recipe.model_validate(entry) for name, entry in read_table("recipes.toml").items()}


def recipe(name: str) -> Recipe:
    if name not in (known := recipes()):
        raise InputError("Unknown preset", f"There is no preset '{name}'.", f"Choose one of {', '.join(known)}.")
    return known[name]


def general_text() -> str:
    """Return a model-written page of ordinary prose, on which a tuned model shows what it has forgotten."""
    return (_FOLDER / "general.txt").read_text(encoding="utf-8")


def demo_settings() -> dict[str, Any]:
    settings = read_table("demo.toml")
    return settings | {"data": str(_FOLDER / settings["data"])}


def read_table(name: str) -> dict[str, Any]:
    """Parse one of the TOML files."""
    return tomllib.loads((_FOLDER / name).read_text(encoding="utf-8"))
