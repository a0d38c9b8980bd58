"""Reads the catalogue, the recipes, the demo and the support table from the data files in `finetune_presets`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

import finetune_presets
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.spec import StrategyName, flatten

_FOLDER = Path(finetune_presets.__file__).parent
CATALOGUE_FACTS_FILE = _FOLDER / "catalogue_facts.jsonl"

SupportStatus = Literal["yes", "partly", "no", "refused"]


class ListedModel(BaseModel):
    """Holds what the wizard shows of a model that it suggests."""

    name: str
    size: str
    license: str
    note: str


class EncoderModel(BaseModel, frozen=True):
    """Describes an encoder that `model=auto` may try. encoders.toml explains the fields. The defaults are BERT's."""

    name: str
    context: int = 512
    layer_parameters: int = 85_000_000
    parameters: int = 110_000_000
    embeds: bool = True
    tunes: bool = True
    is_multilingual: bool = False
    compares_pairs: bool = False
    only_for_long_texts: bool = False


class CatalogueModel(ListedModel):
    """Describes a language model."""

    facts: ModelFacts
    is_gated: bool = False
    suffers_in_4_bits: bool = False
    """Whether QLoRA is known to cost it more quality than it does other models."""
    default_with_gpu: bool = False

    @property
    def is_open(self) -> bool:
        """Whether anyone may download it, and use it for anything."""
        return self.license in ("Apache-2.0", "MIT") and not self.is_gated


class Recipe(BaseModel):
    """Holds the settings of a recipe, which `--preset` names, and the dataset that it uses by default."""

    about: str
    settings: dict[str, Any]
    default_data: dict[str, Any]
    """The keys that describe the recipe's own dataset. They are all dropped if the user gives other data."""

    def with_overrides(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the recipe's settings by dotted key, with the user's `overrides` on top."""
        settings = flatten(self.settings)
        if overrides.get("data", self.default_data["data"]) == self.default_data["data"]:
            data_settings = flatten(self.default_data)
            if any(key.startswith(("columns.", "prompt_template")) for key in overrides):
                data_settings = {key: value for key, value in data_settings.items() if not key.startswith("columns.")}
            settings |= data_settings
        return settings | dict(overrides)


class HardwareSupport(BaseModel):
    """Says which strategies have run on one kind of device. support.toml explains the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    name_in_sentence: str
    kind: str
    match: str | None = None
    only_wsl: bool = False
    single: SupportStatus = "no"
    ddp: SupportStatus = "no"
    fsdp: SupportStatus = "no"
    pipeline: SupportStatus = "no"
    zero2: SupportStatus = "no"
    multi_node: SupportStatus = "no"
    evidence: str

    def status_of(self, strategy: StrategyName) -> SupportStatus:
        status: SupportStatus = getattr(self, strategy)
        return status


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


@cache
def catalogue() -> list[CatalogueModel]:
    facts = map(ModelFacts.model_validate_json, CATALOGUE_FACTS_FILE.read_bytes().splitlines())
    entries = read_table("catalogue.toml")["models"]
    return [CatalogueModel(**entry, facts=own) for entry, own in zip(entries, facts, strict=True)]


@cache
def encoders() -> list[EncoderModel]:
    return [EncoderModel(**entry) for entry in read_table("encoders.toml")["models"]]


def encoder_named(name: str) -> EncoderModel:
    return next((model for model in encoders() if model.name == name), EncoderModel(name=name))


def default_model(has_gpu: bool) -> str:
    return next(model.name for model in catalogue() if model.default_with_gpu == has_gpu)


def recipes() -> dict[str, Recipe]:
    return {name: Recipe.model_validate(entry) for name, entry in read_table("recipes.toml").items()}


def recipe(name: str) -> Recipe:
    if name not in (known := recipes()):
        raise InputError("Unknown preset", f"There is no preset '{name}'.", f"Choose one of {', '.join(known)}.")
    return known[name]


def general_text() -> str:
    """Return a model-written page of ordinary prose, which is used to measure catastrophic forgetting."""
    return (_FOLDER / "general.txt").read_text(encoding="utf-8")


class ReplayPrompts(NamedTuple):
    questions: list[str]
    openings: list[str]
    """These are the first words of documents."""


def replay_prompts() -> ReplayPrompts:
    """Return the model-written prompts of `replay`: each form filled with each of its subjects."""
    table = read_table("replay.toml")
    questions, openings = (
        [form.format(subject) for group in table.values() for form in group[kind] for subject in group["subjects"]]
        for kind in ReplayPrompts._fields
    )
    return ReplayPrompts(questions, openings)


def demo_settings() -> dict[str, Any]:
    settings = read_table("demo.toml")
    return settings | {"data": str(_FOLDER / settings["data"])}


def read_table(name: str) -> dict[str, Any]:
    """Parse one of the TOML files."""
    return tomllib.loads((_FOLDER / name).read_text(encoding="utf-8"))
