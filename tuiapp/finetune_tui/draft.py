"""The answers so far, and what follows from them. The wizard, the plain guide and the Python API all work on this."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune_engine.contract.presets import Recipe
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import KEYS, Spec, flatten
from finetune_engine.hardware import Machine, detect
from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan, make_plan
from finetune_engine.runs import control
from finetune_engine.runs.create import check_trainable, create_run, default_folder, make_request, plan_run
from finetune_engine.util.progress import Progress
from finetune_engine.worker.client import Worker

NO_COLUMNS: dict[str, str | None] = dict.fromkeys(("columns.prompt", "columns.response", "columns.text"))
_READ_BY_THE_WORKER = (
    *("model", "revision", "trust_remote_code", "data", "data_config", "data_split"),
    *("system_prompt", "template_date", "max_length", "eval_data", "eval_split"),
)
_ABOUT_THE_DATA = ("data_config", "data_split", *(key for key in KEYS if key.startswith("columns.")))
_SMALLEST_BY = ("micro_batch_tokens", "activation_checkpointing", "optimizer_state", "gradient_sum")


@dataclass
class Draft:
    settings: dict[str, Any] = field(default_factory=dict)
    """The spec keys that the user has set."""
    machine: Machine = field(default_factory=detect)
    out: str | None = None
    sample_prompts: list[str] = field(default_factory=list)
    recipe_data_keys: frozenset[str] = frozenset()
    """Those that describe a recipe's own dataset, and so go when it does."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(recipe.under({}), recipe_data_keys=frozenset(flatten(recipe.default_data)) - {"data"})

    @classmethod
    def cloned_from(cls, folder: RunFolder) -> Self:
        spec = folder.read_spec()
        values = spec.by_key()
        return cls({key: values[key] for key in ("model", "data", *spec.set_by_user) if values.get(key) is not None})

    def request(self, changes: Mapping[str, Any] | None = None) -> Spec:
        """The request as it would be with `changes`, in which an empty value unsets its key."""
        return make_request(self._with(changes or {}))

    def update(self, changes: Mapping[str, Any]) -> None:
        if changes.get("data", self.settings.get("data")) != self.settings.get("data"):
            changes = {**dict.fromkeys((*_ABOUT_THE_DATA, *self.recipe_data_keys)), **changes}
            self.recipe_data_keys = frozenset()
        if changes.get("model", self.settings.get("model")) != self.settings.get("model"):
            changes = {"trust_remote_code": None, "revision": None, **changes}  # A yes holds for one model only.
        self.settings = self._with(changes)

    def plan(self, worker: Worker, progress: Progress, changes: Mapping[str, Any] | None = None) -> Plan:
        return plan_run(self.request(changes), self.machine, worker, progress)

    def replan(self, earlier: Plan, changes: Mapping[str, Any]) -> Plan | None:
        """At once, from the earlier plan's facts; or None where the changes mean reading model or data again."""
        if any(key in _READ_BY_THE_WORKER or key.startswith("columns.") for key in changes):
            return None
        return make_plan(self.request(changes), self.machine, earlier.model, earlier.data)

    def folder(self) -> RunFolder:
        return RunFolder.at(self.out) if self.out else default_folder(self.request())

    def command(self, plan: Plan, option: Option) -> str:
        """The one line that repeats the run."""
        values = option.spec.by_key()
        keys = dict.fromkeys(key for key in pinned(plan, option).spec.set_by_user if key not in ("model", "data"))
        flags = [part for key in keys for part in ("--set", f"{key}={as_text(values[key])}")]
        return shlex.join(["finetune-tui", "train", "--model", values["model"], "--data", values["data"] or "", *flags])

    def save(self, plan: Plan, option: Option, folder: RunFolder) -> None:
        create_run(folder, plan, pinned(plan, option), self.machine)
        self.out = None

    def start(self, plan: Plan, option: Option, folder: RunFolder | None = None) -> RunFolder:
        folder = folder or self.folder()
        check_trainable(folder, plan, option, self.machine)
        self.save(plan, option, folder)
        control.start(folder, self.machine)
        return folder

    def _with(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        merged = {**self.settings, **{key: None if value == "" else value for key, value in changes.items()}}
        return {key: value for key, value in merged.items() if value is not None}


def pinned(plan: Plan, option: Option) -> Option:
    """An option that is not the recommended one is the user's own choice, and is recorded so."""
    if option is plan.recommended:
        return option
    keys = ("method", "strategy", "devices", *(_SMALLEST_BY if "least memory" in option.goals else ()))
    chosen = tuple(dict.fromkeys((*option.spec.set_by_user, *keys)))
    return replace(option, spec=option.spec.model_copy(update={"set_by_user": chosen}))


def as_text(value: object) -> str:
    """A spec value as `--set` takes it."""
    if isinstance(value, list | tuple):
        return ",".join(value)
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
