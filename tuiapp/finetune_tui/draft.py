"""The facade through which the wizard, the guide, the commands and the Python API plan, create and start runs.

A `Draft` collects the user's settings, and turns them into a plan and then into a run folder. `start_run` starts or
resumes the run in a folder. No front end takes these steps on its own, so they cannot disagree.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, cast

from finetune_engine.commands.export import Export
from finetune_engine.commands.inputs import DescribeModel, InspectData, SurveyData
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.export import ExportFormat, Quantisation
from finetune_engine.contract.inference import CorrectionReport
from finetune_engine.contract.objectives import DPO, GRPO, KTO, OBJECTIVES, SFT
from finetune_engine.contract.presets import Recipe
from finetune_engine.contract.reports import DataReport, ModelFacts
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import (
    AUTO_MODEL,
    KEY_INFO,
    OPTIONAL_COLUMNS,
    RESUME_KEYS,
    SOURCE_KEYS,
    Spec,
    declared_key,
    flatten,
)
from finetune_engine.contract.tasks import (
    PREFERENCES_JOB,
    DataPreview,
    jobs,
    task_of,
)
from finetune_engine.contract.trust import all_code, require_trust
from finetune_engine.hardware import Machine, detect
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.hardware.host import detect_host
from finetune_engine.plan.catalogue import SUGGESTED_COUNT, Suggestion, suggest_encoders, suggest_models
from finetune_engine.plan.recommend import Plan, make_plan
from finetune_engine.plan.search.options import Option
from finetune_engine.runs import control
from finetune_engine.runs.create import (
    check_trainable,
    check_unused,
    create_run,
    default_folder,
    make_request,
    plan_run,
    with_model,
)
from finetune_engine.runs.history import past_runs
from finetune_engine.util.locations import absolute
from finetune_engine.util.progress import Progress, ignore_progress
from finetune_engine.worker.client import Worker

Settings = Mapping[str, object]
"""Values by spec key. They are checked only when a `Spec` is made of them, so they may be of any type."""

EXPORT_CHOICES = {
    "merged": "Merged: one model for transformers or vLLM",
    "gguf q4_k_m": "GGUF in q4_k_m, for llama.cpp and Ollama: the usual small size",
    "gguf q5_k_m": "GGUF in q5_k_m: a sixth larger, and closer to the model",
    "gguf q6_k": "GGUF in q6_k: a third larger, and closer still",
    "gguf q8_0": "GGUF in q8_0: nearly exact, and needs no llama.cpp to make",
    "gguf q4_0": "GGUF in q4_0: as small as q4_k_m, and needs no llama.cpp to make",
    "gguf f16": "GGUF in f16: not quantised",
    "hub": "The Hugging Face Hub, as a private model",
}
_ENCODER_EXPORT_CHOICES = {
    "merged": "A folder for transformers or sentence-transformers",
    "onnx": "ONNX, which runs without torch",
    "hub": EXPORT_CHOICES["hub"],
}
NO_COLUMNS: dict[str, str | None] = dict.fromkeys(
    ("columns.prompt", "columns.response", "columns.text", "prompt_template")
)
"""The change that unsets the choice of columns."""
_MAX_RUNS_OFFERED = 30
_KEYS_THAT_SETTLE_THE_OBJECTIVE = {"objective", "task", *SFT.keys}
_LEAST_MEMORY_KEYS = ("micro_batch_tokens", "activation_checkpointing", "optimizer_state", "gradient_sum")
"""The keys that set the "least memory" option apart from the others of its method and strategy."""


@dataclass
class Draft:
    """A run that is being set up, and has no folder yet.

    In the `changes` that its methods take, None unsets a key. So does an empty string, unless `can_be_empty(key)`.
    """

    settings: dict[str, object] = field(default_factory=dict)
    """The spec keys that the user has set."""
    machine: Machine = field(default_factory=detect)
    out: str | None = None
    """The run folder that the user chose, if any."""
    sample_prompts: list[str] = field(default_factory=list)
    """Prompts from the data, for the chat to suggest."""
    recipe_data_keys: frozenset[str] = frozenset()
    """The keys that describe a recipe's own dataset, which are unset when other data is chosen."""
    earlier_sources: list[str] = field(default_factory=list)
    """In the wizard, the sources that were chosen before the present one, to be mixed with it."""
    survey: DataPreview | None = None
    """The job that the data was last seen to be for. Choosing other data forgets it."""
    keeps_objective: bool = False
    """Whether the draft repeats a run, and so must not be given the objective that its data suggests."""

    @classmethod
    def from_arguments(cls, settings: Settings, out: str | None = None, hardware: str | None = None) -> Self:
        """Return the draft of a command or an API call. Bad arguments are reported here, before any slow work."""
        draft = cls(dict(settings), detect() if hardware is None else machine_from_gpu_name(hardware), out)
        draft.request()
        if out is not None:
            check_unused(draft.folder())
        return draft

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        return cls(dict(recipe.with_overrides({})), recipe_data_keys=frozenset(flatten(recipe.default_data)) - {"data"})

    @classmethod
    def cloned_from(cls, folder: RunFolder) -> Self:
        """Return a draft with the model, the data and the user's own settings of an earlier run."""
        spec = folder.read_spec()
        require_trust(all_code(folder, spec))  # The new run's code counts as chosen by the user.
        if spec.parent and not RunFolder.at(spec.parent).holds_run():
            cause = f"{folder.path.name} went on from {spec.parent}, which is gone."
            raise InputError("This run cannot be repeated", cause, "Put that run back, or train this one further.")
        values = spec.by_key()
        keys = [key for key in ("data", *spec.set_by_user) if key != "parent" and values.get(key) is not None]
        settings = {key: values[key] for key in keys} | {"model": spec.requested_model}
        return cls(settings, earlier_sources=list(spec.source_paths[:-1]), keeps_objective=True)

    @classmethod
    def going_on_from(cls, folder: RunFolder, data: str = "") -> Self:
        """Return a draft that trains an earlier run's result further. Without `data`, that is still to be chosen."""
        if folder.read_spec().is_encoder:  # It is fitted anew, to its own data and to the new.
            draft = cls.cloned_from(folder)
            draft.add_source()
            draft.update({"data": data})
            return draft
        return cls({"model": str(folder.path), **({"data": data} if data else {})})

    @classmethod
    def with_corrected_data(cls, folder: RunFolder, corrected: CorrectionReport) -> Self:
        """Return a draft that repeats a run on its corrected data. The run itself has memorised the wrong rows."""
        settings = cls.cloned_from(folder).settings
        columns = ("columns.header",) if corrected.keeps_columns else ("columns.", "prompt_template")
        outdated = ("data_", "encoding", "sources.", *columns)
        kept = {key: value for key, value in settings.items() if not key.startswith(outdated) or key == "data_fraction"}
        return cls(kept | {"data": corrected.out})

    def text(self, key: str) -> str:
        """Return a setting as the user would type it, which is empty if it is unset."""
        return self.last_source if key == "data" else as_text(self.settings.get(self._stored_key(key)))

    @property
    def last_source(self) -> str:
        """The source that is being chosen. The key `data`, and the keys that say how to read it, refer to this one."""
        return "".join(self._sources[len(self.earlier_sources) :])

    @property
    def _sources(self) -> list[str]:
        data = self.settings.get("data")
        return list(data) if isinstance(data, list | tuple) else [str(data)] if data else []

    def add_source(self) -> None:
        """Keep the present source with its own keys, so that the next one chosen is mixed with it."""
        self.earlier_sources = self._sources
        number = len(self.earlier_sources)
        own = {key: self.settings.pop(key) for key in SOURCE_KEYS if key in self.settings}
        self.settings |= {f"sources.{number}.{key}": value for key, value in own.items()}
        self.update({"data_weights": None, "task": None})
        if not self.settings.get("reward"):  # The next source may have no preferences.
            self.update({"objective": None})

    def remove_source(self) -> None:
        """Forget the source that is being chosen, and go back to the one before it."""
        self.update({"data": "", "data_weights": None})
        self.earlier_sources = self.earlier_sources[:-1]
        if not self.earlier_sources:
            self.settings = {key.removeprefix("sources.1."): value for key, value in self.settings.items()}

    def _stored_key(self, key: str) -> str:
        has_own_keys = self.earlier_sources and key in SOURCE_KEYS
        return f"sources.{len(self.earlier_sources) + 1}.{key}" if has_own_keys else key

    def request(self, changes: Settings | None = None) -> Spec:
        """Check the settings as they would be after `changes`, and return them as a spec."""
        return make_request(self._settings_after(changes or {}))

    def update(self, changes: Settings) -> None:
        """Apply `changes`. Choosing other data or another model unsets the keys that described the old one."""
        if "data" in changes and changes["data"] != self.last_source:
            data_keys = [key for key, info in KEY_INFO.items() if info.resets_with_data]
            changes = {**dict.fromkeys((*data_keys, *self.recipe_data_keys)), **changes}
            self.recipe_data_keys = frozenset()
            self.survey = None
        if changes.get("model", self.settings.get("model")) != self.settings.get("model"):
            changes = {"trust_remote_code": None, "revision": None, **changes}  # Trust is given to one model only.
        self.settings = self._settings_after(changes)

    def keys_that_differ_from(self, folder: RunFolder) -> list[str]:
        """Return the draft's keys that a run has another value for, of those that a resume cannot change."""
        spec = folder.read_spec()
        actual = spec.by_key()
        asked = self.request({"model": spec.model, "data": self.settings.get("data", spec.data)}).by_key()
        model = spec.requested_model
        actual["model"], asked["model"] = model, absolute(str(self.settings.get("model", model)))

        def was_replaced_by_the_run(key: str) -> bool:
            """A run records the commit of a branch, and a time budget cuts its steps down."""
            is_branch = key.endswith("revision") and not re.fullmatch("[0-9a-f]{40}", str(asked[key]))
            is_cut = key in ("max_steps", "warmup_steps") and folder.budget_file.exists()
            return key in spec.set_by_user and (is_branch or is_cut)

        keys = [key for key in self.settings if key not in RESUME_KEYS and asked.get(key) != actual.get(key)]
        return [key for key in keys if not was_replaced_by_the_run(key)]

    def default_folder(self) -> RunFolder:
        """Return a folder under runs/, named after the model, the data and the present time."""
        return default_folder(self.request())

    def folder(self) -> RunFolder:
        """Return the folder that the run would get if it were created now."""
        return self.default_folder() if self.out is None else RunFolder.at(self.out)

    def survey_data(self, worker: Worker, progress: Progress, changes: Settings | None = None) -> DataPreview:
        """Say what job the data would be for after `changes`. This needs no model."""
        return worker.run(SurveyData(self.request(changes)), progress)

    def suggested_models(self) -> list[Suggestion]:
        """Return up to three models for the surveyed job on this machine, the recommended one first."""
        if self.survey is None:
            return []
        encoders = suggest_encoders(self.request(), self.survey, self.machine)
        return [*encoders, *suggest_models(self.survey, self.machine)][:SUGGESTED_COUNT]

    def read_model(self, worker: Worker, progress: Progress) -> ModelFacts:
        """Read the model's config. That is enough to plan with, so missing weights are an error only in `create`."""
        return worker.run(DescribeModel(with_model(self.request(), self.machine, worker, progress)), progress)

    def read_data(self, worker: Worker, progress: Progress, examples: int, preview: bool = False) -> DataReport:
        """Report on the data, with this many examples to show. A `preview` reads only the first rows."""
        request = with_model(self.request(), self.machine, worker, progress)
        return worker.run(InspectData(request, examples, preview), progress)

    def read_data_and_choose_objective(
        self, worker: Worker, progress: Progress, examples: int, preview: bool = False
    ) -> DataReport:
        """Read the data as the wizard does: by DPO if it has pairs, and by KTO if it has good and bad replies."""
        settings = self.settings
        report = self.read_data(worker, progress, examples, preview)
        is_open = not (self.keeps_objective or _KEYS_THAT_SETTLE_THE_OBJECTIVE & settings.keys())
        # The user may have typed another path while this one was read.
        if report.suggested_objective and is_open and self.settings is settings:
            self.update({"objective": report.suggested_objective})
            return self.read_data(worker, progress, examples, preview)
        return report

    def plan(self, worker: Worker, progress: Progress, changes: Settings | None = None) -> Plan:
        """Read the model and the data, and plan against the disk that the run folder will be on."""
        machine = self.machine
        if not machine.is_imagined:
            machine = machine.model_copy(update={"host": detect_host(self.folder().path)})
        return plan_run(self.request(changes), machine, worker, progress)

    def replan(self, earlier: Plan, changes: Settings) -> Plan | None:
        """Plan at once from an earlier plan's facts. Return None if the model or the data must be read again."""
        request = self.request(changes)
        if any(KEY_INFO[declared_key(key)].needs_reread for key in changes):
            return None
        if request.model == AUTO_MODEL:  # The changes may call for another model.
            return None
        return make_plan(request, earlier.machine, earlier.model, earlier.data)

    def save(self, plan: Plan, option: Option, folder: RunFolder | None = None) -> RunFolder:
        """Write the run folder, even if the run could only train on another machine."""
        folder = folder or self.folder()
        create_run(folder, plan, as_chosen(plan, option), plan.machine)
        self.out = None  # That folder is now taken.
        return folder

    def create(self, plan: Plan, option: Option, folder: RunFolder | None = None) -> RunFolder:
        """Check that the run can train on this machine, and write its folder for `start_run`."""
        folder = folder or self.folder()
        check_trainable(folder, plan, option, plan.machine)
        return self.save(plan, option, folder)

    def _settings_after(self, changes: Settings) -> dict[str, object]:
        settings = dict(self.settings)
        for key, value in changes.items():
            settings[self._stored_key(key)] = None if value == "" and not can_be_empty(key) else value
        if self.earlier_sources and "data" in changes:
            settings["data"] = [*self.earlier_sources, *filter(None, [changes["data"]])]
            if not changes["data"]:
                settings.pop("data_weights", None)
        if changes.get("reward"):  # Neither of these two keys can be set without the other.
            settings |= {"objective": changes.get("objective") or GRPO.name, "task": changes.get("task")}
        elif "objective" in changes and (objective := OBJECTIVES.get(str(changes["objective"] or SFT.name))):
            settings |= {key: None for other in OBJECTIVES.values() for key in other.keys if key not in objective.keys}
        return {key: value for key, value in settings.items() if value is not None}


def start_run(
    folder: RunFolder, worker: Worker, progress: Progress = ignore_progress, changes: Mapping[str, str] | None = None
) -> RunFolder:
    """Start a run in the background, from its last checkpoint if it has one. Return the folder that it trains in."""
    machine = detect(Path.cwd() if folder.is_read_only() else folder.path)
    return control.resume(folder, machine, worker, progress, changes)


def comparable_runs(folder: RunFolder) -> list[RunFolder]:
    """Return the latest other runs that have a model."""
    return [other for other in past_runs() if other != folder and other.model_dir.is_dir()][:_MAX_RUNS_OFFERED]


def prompt_settings(answer: str, columns: Sequence[str]) -> dict[str, str | None]:
    """Return the change that makes a prompt of this answer, which is a list of columns or a template over them."""
    return {"prompt_template" if "{" in answer and answer not in columns else "columns.prompt": answer}


def job_settings(job: str, survey: DataPreview | None) -> dict[str, str | None]:
    """Return the changes that train for a job. The job of earning a reward needs that reward instead."""
    if jobs()[job] is PREFERENCES_JOB:
        return {"task": None, "objective": (DPO if survey and "rejected" in survey.roles else KTO).name}
    return {"task": task_of(job), "objective": SFT.name}


def export_choices(folder: RunFolder) -> dict[str, str]:
    return _ENCODER_EXPORT_CHOICES if folder.read_spec().is_encoder else EXPORT_CHOICES


def export_command(folder: RunFolder, choice: str, out: str) -> Export:
    """Return the command for one of `export_choices`."""
    kind, _, quantisation = choice.partition(" ")
    return Export(folder, cast(ExportFormat, kind), out, cast(Quantisation, quantisation or "f16"))


def default_predictions_path(data: str) -> str:
    return _derived_path(data, "predictions")


def default_corrected_path(folder: RunFolder) -> str:
    return _derived_path(folder.read_spec().source_paths[0], "corrected")


def _derived_path(data: str, word: str) -> str:
    """Return a name for a file made from `data`: in the working folder, and in the same format if that is written."""
    stem, _, suffix = re.sub(r"(?i)\.gz$", "", Path(data).name).rpartition(".")
    suffixes = {"json": "jsonl", **{kept: kept for kept in ("tsv", "jsonl", "parquet", "xlsx")}}
    return f"{stem or suffix}-{word}.{suffixes.get(suffix.lower(), 'csv')}"


def can_be_empty(key: str) -> bool:
    """Return whether an empty string is a value of this key. An empty context column means none, and not a guess."""
    return key.endswith(tuple(f"columns.{role}" for role in OPTIONAL_COLUMNS))


def model_warning(facts: ModelFacts) -> str | None:
    """Return what the user should know as soon as they have chosen this model, if anything."""
    if facts.lacks_weights:
        return "This model's folder has no weights. You can plan a run with it, but not start one."
    return None


def as_chosen(plan: Plan, option: Option) -> Option:
    """Return the option as it is saved: unless it is the recommended one, what defines it counts as set by the user."""
    if option is plan.recommended:
        return option
    keys = [*option.spec.set_by_user, "method", "strategy", "devices"]
    if "least memory" in option.goals:
        keys += _LEAST_MEMORY_KEYS
        if option.spec.strategy == "fsdp":
            keys.append("fsdp_reduce_once")
    return replace(option, spec=option.spec.model_copy(update={"set_by_user": tuple(dict.fromkeys(keys))}))


def train_command(plan: Plan, option: Option) -> str:
    """Return the command line that repeats a run."""
    values = option.spec.by_key()
    command = ["finetune-tui", "train", "--model", option.spec.requested_model]
    for source in option.spec.source_paths or [""]:
        command += ["--data", source]
    for key in as_chosen(plan, option).spec.set_by_user:
        if key not in ("model", "parent", "data"):
            command += ["--set", f"{key}={as_text(values[key])}"]
    return shlex.join(command)


def as_text(value: object) -> str:
    """Return a spec value in the form that `--set` takes."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
