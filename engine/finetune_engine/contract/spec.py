"""The spec holds every setting of a run, and records which of them the user chose.

Each key is declared once, on its field, with a `KeyInfo`. The key lists, the wizard's help and docs/settings.md are
all derived from those declarations.
"""

import codecs
import contextlib
import datetime
import difflib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.objectives import OBJECTIVES, REWARD_FORMS, SFT, ObjectiveInfo, Reward
from finetune_engine.contract.tasks import CHAT, TASKS, TaskInfo
from finetune_engine.util.units import ceil_div, join_words, plural

Method = Literal["full", "lora", "qlora", "head"]
Family = Literal["causal", "encoder"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Optimizer = Literal["fused", "torch", "8bit", "paged_8bit"]
ForwardPath = Literal["packed", "padded", "plain"]
Storage = Literal["fp32", "bf16"]
StrategyName = Literal["single", "ddp", "fsdp", "pipeline", "zero2"]

METHOD_NAMES: dict[Method, str] = {"full": "Full", "lora": "LoRA", "qlora": "QLoRA", "head": "Head"}
CAUSAL_METHODS: tuple[Method, ...] = ("full", "lora", "qlora")
AUTO_MODEL = "auto"
"""A request with this model has the planner choose one."""
STRATEGY_NAMES: dict[StrategyName, str] = {
    "single": "One device",
    "ddp": "DDP",
    "fsdp": "FSDP",
    "pipeline": "Pipeline",
    "zero2": "ZeRO-2",
}

DEFAULT_MAX_LENGTH_LIMIT = 8192
"""Unless the user sets it, `max_length` is at most this."""
_OPEN_SECTIONS = ("sources", "template_kwargs")
"""The user names the keys in these sections. Each is declared as "SECTION.*"."""


Rule = tuple[bool, str, str]
"""Whether the settings break a rule, the cause to report if so, and the setting that mends it."""

OnResume = Literal["fingerprinted", "compared", "changeable"]


@dataclass(frozen=True)
class KeyInfo:
    """Describes one spec key, beyond its type and its default."""

    help: str
    group: str
    """The heading under which the key is listed."""
    on_resume: OnResume
    """How a resume treats the key. A "compared" key must equal its value in the checkpoint. A "fingerprinted" key
    selects the model or the data, whose fingerprints are compared instead. A "changeable" key may take a new value."""
    needs_reread: bool = False
    """Whether a change means reading the model or the data again before planning."""
    resets_with_data: bool = False
    """Whether the value describes one dataset, and so is unset when the user chooses another."""
    on_data_screen: bool = False
    """Whether the settings of the wizard's Data screen list the key first."""
    is_planned: bool = False
    """Whether the planner chooses the value when the user does not."""


_InputKey = partial(KeyInfo, group="Model and data", on_resume="fingerprinted", needs_reread=True)
_DatasetKey = partial(_InputKey, resets_with_data=True)
_LearningKey = partial(KeyInfo, group="What is learnt", on_resume="compared")
_ResumeKey = partial(KeyInfo, group="Time and memory", on_resume="changeable")


def _digits_as_int(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _false_as_off(value: object) -> object:
    """Undo YAML's reading of an unquoted `off` as a boolean."""
    return "off" if value is False else value


def _off_as_zero(value: object) -> object:
    return 0 if value in ("off", "false") else value


def _comma_separated(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [name for part in value.strip("[]").split(",") if (name := part.strip(" '\""))]


def _names_or_none(value: object) -> object:
    return () if value in ("none", None) else _comma_separated(value)


def _one_or_several(value: object) -> object:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _text_encoding(name: str | None) -> str | None:
    try:
        if not name:
            return None
        "a".encode(name)  # This refuses the codecs that are no text encodings, such as zip.
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("it must be an encoding such as utf-8, cp1252 or shift_jis") from None


def _one_of(names: Collection[str]) -> AfterValidator:
    """Return the check of a registered kind's name. `names` is read each time, so later registrations count."""

    def check(name: str | None) -> str | None:
        if name is not None and name not in names:
            raise ValueError(f"it should be {join_words([repr(one) for one in names], 'or')}")
        return name

    return AfterValidator(check)


def _valid_reward(text: str | None) -> str | None:
    return str(Reward.parse(text)) if text else None


def is_template_variable(name: str) -> bool:
    """Return whether a chat template's variable may be set under this name. Rendering itself sets the others."""
    reserved = ("messages", "tools", "add_generation_prompt", "true", "false", "none")
    return name.isascii() and name.isidentifier() and name.lower() not in reserved


def _template_variables(variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Read the values that were typed as JSON, such as false or 3. Anything else is text."""
    parsed = dict(variables)
    for name, value in variables.items():
        if not is_template_variable(name):
            raise ValueError(f"'{name}' cannot be a variable of a chat template")
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                parsed[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return parsed


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Columns(_Section):
    """Says which of the data's columns play which role. Those that are unset are detected."""

    prompt: Annotated[
        str | None,
        _DatasetKey(
            "The prompt's columns, separated by commas. Each is a name, a number from 1, or a nested field as `a.b`."
        ),
    ] = None
    response: Annotated[
        str | None, _DatasetKey("The reply's column, named in the same way. Several make a JSON object.")
    ] = None
    rejected: Annotated[
        str | None, _DatasetKey("The column of the worse reply in a pair. An empty value means none.")
    ] = None
    winner: Annotated[
        str | None,
        _DatasetKey("A column that says which of a pair's two replies is the better one. An empty value means none."),
    ] = None
    context: Annotated[
        str | None, _DatasetKey("A column that is added to the prompt. An empty value means none.", on_data_screen=True)
    ] = None
    system: Annotated[str | None, _DatasetKey("The column of each row's system prompt. An empty value means none.")] = (
        None
    )
    tools: Annotated[str | None, _DatasetKey("The column of each row's tools. An empty value means none.")] = None
    text: Annotated[str | None, _DatasetKey("A column to train on as plain text.")] = None
    text_if_present: Annotated[
        str | None, _DatasetKey("As `columns.text`, where the data has this column and no other is named.")
    ] = None
    is_good: Annotated[
        str | None,
        _DatasetKey(
            "A column that marks each reply as good or bad. Only KTO keeps the bad ones. An empty value means none."
        ),
    ] = None
    header: Annotated[bool | None, _DatasetKey("Whether a CSV file or a sheet has a header.", on_data_screen=True)] = (
        None
    )


OPTIONAL_COLUMNS = ("rejected", "winner", "context", "system", "tools", "is_good")
"""A table may do without these columns. An empty value says that it does, and so turns their detection off."""


class Lora(_Section):
    """Configures the adapter of LoRA and QLoRA."""

    rank: Annotated[int, _LearningKey("The adapter's size. A higher rank can learn more.", is_planned=True)] = Field(
        16, gt=0, le=2**16
    )
    alpha: Annotated[float, _LearningKey("The adapter is scaled by alpha over rank.", is_planned=True)] = Field(
        32, gt=0
    )
    dropout: Annotated[float, _LearningKey("The dropout probability on the adapter's input.")] = Field(0, ge=0, lt=1)
    targets: Annotated[
        tuple[str, ...],
        BeforeValidator(_comma_separated),
        Field(min_length=1),
        _LearningKey(
            "Layer names, separated by commas. `all-linear` is every one that can take an adapter, but the head."
        ),
    ] = ("all-linear",)
    expert_rank: Annotated[
        int, _LearningKey("The rank of each expert's adapter, in a mixture of experts. 0 adapts none.", is_planned=True)
    ] = Field(0, ge=0, le=2**16)


class Quant(_Section):
    """Configures the quantisation of QLoRA's base weights."""

    bits: Annotated[
        Literal[4, 8], BeforeValidator(_digits_as_int), _LearningKey("QLoRA's base weights: 4 (NF4) or 8.")
    ] = 4
    double: Annotated[bool, _LearningKey("Whether the 4-bit scales are quantised too.")] = True
    experts: Annotated[
        bool, _LearningKey("Whether a mixture of experts has its experts in 4 bits too.", is_planned=True)
    ] = False


class Spec(_Section):
    """Holds a run's settings. A request has the user's keys over the defaults, and the planner fills in the rest."""

    model: Annotated[str, _InputKey("A Hub id, a model's folder, a run to go on from, or `auto`.")] = Field(
        AUTO_MODEL, min_length=1
    )
    family: Annotated[
        Family, _InputKey("`causal` or `encoder`. With `model=auto`, it says which to choose from.", is_planned=True)
    ] = "causal"
    candidates: Annotated[
        tuple[str, ...],
        BeforeValidator(_names_or_none),
        _InputKey("The encoders that `model=auto` tries, cheapest first, separated by commas.", is_planned=True),
    ] = ()
    parent: Annotated[
        str | None, _InputKey("The run that was given as the model. `model` then names that run's base.")
    ] = None
    revision: Annotated[
        str | None, _InputKey("A Hub branch, tag or commit. A run records the commit.", on_resume="compared")
    ] = None
    trust_remote_code: Annotated[
        bool, _InputKey("Whether the model's own Python may run. On somebody else's run, it allows that run's code.")
    ] = False

    data: Annotated[
        str | Annotated[tuple[str, ...], Field(min_length=2)] | None,
        BeforeValidator(_one_or_several),
        _InputKey("A file, a folder or a Hub dataset, or a list of them to mix."),
    ] = None
    data_config: Annotated[
        str | None, _DatasetKey("A Hub dataset's config, or an xlsx sheet.", on_data_screen=True)
    ] = None
    data_split: Annotated[
        str | None, _DatasetKey("The split to train on, where it is not `train`.", on_data_screen=True)
    ] = None
    data_revision: Annotated[
        str | None, _DatasetKey("A Hub dataset's branch, tag or commit. A run records the commit.")
    ] = None
    columns: Columns = Columns()
    prompt_template: Annotated[
        str | None,
        _DatasetKey("The prompt's text, with `{column}` where each of a row's cells goes.", on_data_screen=True),
    ] = None
    data_weights: Annotated[
        tuple[PositiveFloat, ...] | None,
        BeforeValidator(_comma_separated),
        _InputKey(
            "Each source's share of the examples, such as `3,1`. Unset, each example is used once.", on_data_screen=True
        ),
    ] = None
    sources: Annotated[
        dict[str, JsonValue],
        _InputKey(
            "A key for one of several sources, by its number: `sources.2.columns.prompt`. "
            "It may be `columns.*`, `prompt_template`, `data_config`, `data_split`, `data_revision` or `encoding`."
        ),
    ] = {}
    encoding: Annotated[
        str | None,
        AfterValidator(_text_encoding),
        _DatasetKey("A text file's encoding, where it was detected wrongly.", on_data_screen=True),
    ] = None
    task: Annotated[
        str | None,
        _one_of(TASKS),
        _DatasetKey(
            "`chat`, `classification`, `multilabel`, `regression`, `spans`, `extraction` (of JSON) or `text`. "
            "It decides how the model is scored and used.",
            on_data_screen=True,
            is_planned=True,
        ),
    ] = None
    objective: Annotated[
        str,
        _one_of(OBJECTIVES),
        _DatasetKey(
            "`sft` learns from replies, `dpo`, `orpo` and `kto` from preferences, and `grpo` from a reward.",
            on_resume="compared",
            on_data_screen=True,
        ),
    ] = SFT.name
    reward: Annotated[
        str | None,
        AfterValidator(_valid_reward),
        _DatasetKey(f"What GRPO scores a reply by: {REWARD_FORMS}.", on_resume="compared", on_data_screen=True),
    ] = None
    system_prompt: Annotated[str | None, _InputKey("Used in training and in chat, unless a row has its own.")] = None
    template_date: Annotated[datetime.date, _InputKey("The date that a chat template sees.")] = Field(
        default_factory=datetime.date.today
    )
    template_kwargs: Annotated[
        dict[str, JsonValue],
        AfterValidator(_template_variables),
        _InputKey("A variable of the chat template, such as `template_kwargs.enable_thinking=false`."),
    ] = {}
    max_length: Annotated[
        int | None, _InputKey("The most tokens in an example.", on_data_screen=True, is_planned=True)
    ] = Field(None, ge=2)
    data_fraction: Annotated[
        float, _InputKey("The share of the examples to use, as a seeded sample.", needs_reread=False)
    ] = Field(1, gt=0, le=1)
    eval_fraction: Annotated[
        float, _InputKey("The share to hold out. 0 turns evaluation off.", needs_reread=False, is_planned=True)
    ] = Field(0, ge=0, lt=1)
    eval_grouping: Annotated[
        Literal["similar", "identical"],
        _InputKey(
            "Which prompts are held out together: `similar` ones, with each label's share kept, or `identical` ones.",
            needs_reread=False,
        ),
    ] = "similar"
    eval_data: Annotated[str | None, _InputKey("Separate data to evaluate on.", on_data_screen=True)] = None
    eval_split: Annotated[
        str | None, _InputKey("The split of `eval_data`, where it is not `validation` or `test`.")
    ] = None
    eval_revision: Annotated[str | None, _InputKey("As `data_revision`, for `eval_data`.")] = None

    method: Annotated[
        Method, _LearningKey("`full`, `lora`, `qlora`, or `head` on a frozen encoder.", is_planned=True)
    ] = "lora"
    lora: Lora = Lora()
    quant: Quant = Quant()

    beta: Annotated[
        float | None,
        _LearningKey(
            "How strongly DPO, KTO and GRPO hold the model to its start, or the weight of ORPO's odds ratio.",
            is_planned=True,
        ),
    ] = Field(None, ge=0)
    sft_weight: Annotated[
        float,
        _LearningKey(
            "The weight of the good replies' cross-entropy in DPO and KTO, which keeps replies fluent and ending.",
            is_planned=True,
        ),
    ] = Field(0, ge=0)
    group_size: Annotated[int, _LearningKey("How many replies GRPO samples for each prompt.")] = Field(8, ge=2, le=1024)
    max_reply_tokens: Annotated[
        PositiveInt | None, _LearningKey("GRPO cuts a sampled reply off at this length.", is_planned=True)
    ] = None

    learning_rate: Annotated[float, _LearningKey("The size of an update, at its peak.", is_planned=True)] = Field(
        2e-4, gt=0
    )
    search: Annotated[
        bool, _LearningKey("Whether short trials choose `learning_rate`, unless you have set it.", is_planned=True)
    ] = False
    schedule: Annotated[
        Literal["linear", "cosine", "constant"],
        _LearningKey("`linear`, `cosine` or `constant`. No step has a rate of zero."),
    ] = "linear"
    warmup_steps: Annotated[
        NonNegativeInt, _LearningKey("The steps over which the rate rises to its peak.", is_planned=True)
    ] = 0
    epochs: Annotated[float, _LearningKey("Passes over the examples.", is_planned=True)] = Field(1, gt=0, le=10**6)
    max_steps: Annotated[int | None, _LearningKey("The number of steps. It overrides `epochs`.")] = Field(
        None, gt=0, le=10**9
    )
    time_budget_minutes: Annotated[
        float | None,
        _LearningKey("The run takes fewer steps if it must, to end within this time. 0 means none.", is_planned=True),
    ] = Field(None, ge=0, le=10**6)
    batch_size: Annotated[int, _LearningKey("Examples in an optimizer step, over all devices.", is_planned=True)] = (
        Field(16, gt=0, le=10**6)
    )
    replay: Annotated[
        float,
        BeforeValidator(_off_as_zero),
        _LearningKey("The share of general examples that is added to each step, against forgetting.", is_planned=True),
    ] = Field(0, ge=0, le=0.9)
    prompt_dropout: Annotated[
        float,
        _LearningKey(
            "The share of each prompt's own tokens that a step leaves out, against overfitting.", is_planned=True
        ),
    ] = Field(0, ge=0, le=0.5)
    prompt_loss_weight: Annotated[
        float,
        _LearningKey("How much each prompt's own tokens count in the loss, where a reply's count 1.", is_planned=True),
    ] = Field(0, ge=0, le=1)
    seed: Annotated[int, _LearningKey("Fixes the samples, their order and the adapter's initial weights.")] = Field(
        0, ge=0, lt=2**32
    )
    weight_decay: Annotated[float, _LearningKey("Pulls weights towards zero. Norms and biases are never decayed.")] = (
        Field(0, ge=0)
    )
    max_grad_norm: Annotated[float, _LearningKey("Gradients are clipped to this norm. 0 turns clipping off.")] = Field(
        1, ge=0
    )

    strategy: Annotated[
        StrategyName, _ResumeKey("`single`, `ddp`, `fsdp`, `pipeline` or `zero2`.", is_planned=True)
    ] = "single"
    devices: Annotated[PositiveInt, _ResumeKey("GPUs on each machine, or processes on a CPU.", is_planned=True)] = 1
    machines: Annotated[PositiveInt, _ResumeKey("The number of machines (nodes). They must share their storage.")] = 1
    main_address: Annotated[str | None, _ResumeKey("The first machine's address.", is_planned=True)] = None
    main_port: Annotated[
        int | None,
        _ResumeKey("The port of the ranks' rendezvous. On one machine, a free port is found.", is_planned=True),
    ] = Field(None, gt=0, lt=2**16)
    cpu_offload: Annotated[bool, _ResumeKey("Whether FSDP keeps its shards in RAM.")] = False
    fsdp_reduce_once: Annotated[
        bool, _ResumeKey("Whether FSDP keeps gradients unsharded, to reduce them only once a step.", is_planned=True)
    ] = False
    pipeline_head_cost: Annotated[
        float,
        _ResumeKey("The output head's work, in layers. A pipeline's last stage gets that many fewer.", is_planned=True),
    ] = Field(0, ge=0, le=1000)
    precision: Annotated[Precision, _LearningKey("`fp32`, `tf32`, `bf16` or `fp16`.", is_planned=True)] = "fp32"
    optimizer: Annotated[
        Optimizer, _LearningKey("AdamW as `fused` (ours), `torch`, `8bit` or `paged_8bit`.", is_planned=True)
    ] = "fused"
    optimizer_state: Annotated[Storage, _LearningKey("AdamW's moments, in `fp32` or `bf16`.", is_planned=True)] = "fp32"
    gradient_sum: Annotated[
        Storage, _ResumeKey("Whether bf16 gradients are accumulated in `bf16` or `fp32`.", is_planned=True)
    ] = "fp32"
    forward: Annotated[ForwardPath, _ResumeKey("`packed`, or the simpler and slower `padded` or `plain`.")] = "packed"
    kernels: Annotated[
        Literal["auto", "off"],
        BeforeValidator(_false_as_off),
        _ResumeKey("`auto` uses each fused kernel that proves right and faster at start-up, and `off` uses none."),
    ] = "auto"
    micro_batch_tokens: Annotated[
        PositiveInt,
        _ResumeKey(
            "The most tokens in a forward pass. One in a shared prefix counts an eighth; a longer example runs alone.",
            is_planned=True,
        ),
    ] = 2048
    activation_checkpointing: Annotated[
        bool | NonNegativeInt,
        BeforeValidator(_digits_as_int),
        _ResumeKey("Layers to recompute, which saves memory: true, false or a count.", is_planned=True),
    ] = False
    offload_activations: Annotated[
        bool, _ResumeKey("Whether the inputs of the recomputed layers wait in host memory.", is_planned=True)
    ] = False
    tile_tokens: Annotated[
        NonNegativeInt,
        _ResumeKey("The MLPs, the norms and the loss run on this many tokens at a time. 0 means all.", is_planned=True),
    ] = 0
    stream_layers: Annotated[
        bool | NonNegativeInt,
        BeforeValidator(_digits_as_int),
        _ResumeKey("Frozen layers that wait in host memory or on disk: true, false or a count.", is_planned=True),
    ] = False

    eval_every_steps: Annotated[
        PositiveInt | None,
        _ResumeKey(
            "Evaluate every so many steps, besides before the first and after the last. "
            "With `early_stopping`, it can change where the run ends.",
            is_planned=True,
        ),
    ] = None
    save_every_steps: Annotated[PositiveInt | None, _ResumeKey("Write a checkpoint every so many steps.")] = None
    save_every_minutes: Annotated[float, _ResumeKey("Write a checkpoint at least this often.")] = Field(10, gt=0)
    keep_checkpoints: Annotated[
        PositiveInt, _ResumeKey("How many of the last checkpoints are kept, beside the best.", is_planned=True)
    ] = 2
    eval_samples: Annotated[int, _ResumeKey("How many held-out prompts are answered at each evaluation.")] = Field(
        3, ge=0, le=16
    )
    early_stopping: Annotated[
        PositiveInt | None,
        _ResumeKey("End after this many evaluations with no new best, and take the best as the result."),
    ] = None
    result: Annotated[
        Literal["best", "last"],
        _ResumeKey("`last`, or `best`: the best evaluated step, if the last one is clearly worse.", is_planned=True),
    ] = "last"
    reward_timeout_seconds: Annotated[
        float, _ResumeKey("The run stops if the reward takes longer than this for one prompt's replies.")
    ] = Field(60, gt=0, le=10**6)
    report_to: Annotated[
        tuple[Literal["tensorboard", "wandb"], ...],
        BeforeValidator(_names_or_none),
        _ResumeKey("`tensorboard`, `wandb` or both. Unset, nothing is sent anywhere."),
    ] = ()

    set_by_user: tuple[str, ...] = ()

    @classmethod
    def request(cls, settings: Mapping[str, Any]) -> Self:
        """Return the spec that holds just what a user asked for, given by dotted keys."""
        return cls.from_keys(settings, set_by_user=tuple(settings))

    @classmethod
    def from_keys(cls, settings: Mapping[str, Any], set_by_user: Iterable[str]) -> Self:
        """Check dotted keys and their values, and report every mistake at once."""
        if unknown := [_describe_unknown_key(key) for key in settings if declared_key(key) not in KEYS]:
            raise InputError("Unknown setting", " ".join(unknown), "Correct the key; docs/settings.md lists them all.")
        nested: dict[str, Any] = {"set_by_user": tuple(dict.fromkeys(set_by_user))}
        for key, value in settings.items():
            section, _, name = key.partition(".")
            (nested.setdefault(section, {}) if name else nested)[name or section] = value
        try:
            spec = cls.model_validate(nested)
        except ValidationError as error:
            raise InputError(
                "Invalid setting", _describe_invalid_values(error), "Correct the value and try again."
            ) from None
        spec._check_sources()
        return spec

    def _check_sources(self) -> None:
        count = len(self.source_paths)
        if self.data_weights and len(self.data_weights) != count:
            cause = f"data_weights has {len(self.data_weights)} numbers, and the data has {plural(count, 'source')}."
            raise InputError("Invalid setting", cause, "Give one weight for each --data, as in data_weights=3,1.")
        allowed = {f"{number}.{key}" for number in range(1, count + 1) for key in SOURCE_KEYS}
        if refused := sorted(self.sources.keys() - allowed):
            cause = f"There is no key 'sources.{refused[0]}'; the data has {plural(count, 'source')}."
            raise InputError(
                "Unknown setting", cause, f"Write sources.NUMBER.KEY, with one of {', '.join(SOURCE_KEYS)}."
            )
        if self.sources:
            self.split_by_source()  # This checks their values.

    @property
    def source_paths(self) -> tuple[str, ...]:
        return (self.data,) if isinstance(self.data, str) else self.data or ()

    @property
    def source_names(self) -> list[str]:
        """Return a short name for each source. Sources with the same file name are told apart by their numbers."""
        names = [PurePath(path).name for path in self.source_paths]
        return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]

    def with_only(self, data: str) -> Self:
        """Return the spec with `data` as its one source."""
        return self.model_copy(update={"data": data, "data_weights": None, "sources": {}})

    def split_by_source(self) -> list[Self]:
        """Return a spec for each source, with that source's own keys applied."""
        specs = []
        for number, path in enumerate(self.source_paths, 1):
            own = {key: self.sources[f"{number}.{key}"] for key in SOURCE_KEYS if f"{number}.{key}" in self.sources}
            specs.append(self.with_only(path).replace(own) if own else self.with_only(path))
        return specs

    def by_key(self) -> dict[str, Any]:
        """Return every setting under its dotted key, as JSON values."""
        return flatten(self.model_dump(mode="json", exclude={"set_by_user"}))

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with these dotted keys changed."""
        return self.from_keys(self.by_key() | dict(changes), self.set_by_user)

    @property
    def is_encoder(self) -> bool:
        return self.family == "encoder"

    @property
    def chooses_method(self) -> bool:
        """Whether the run itself finds out if a head or fine-tuning scores better."""
        return self.is_encoder and "method" not in self.set_by_user

    @property
    def requested_model(self) -> str:
        """The model as a user would name it to repeat the run."""
        return AUTO_MODEL if self.candidates else self.parent or self.model

    @property
    def world_size(self) -> int:
        return self.devices * self.machines

    @property
    def stages(self) -> int:
        """The number of ranks among which the layers are divided."""
        return self.world_size if self.strategy == "pipeline" else 1

    @property
    def data_ranks(self) -> int:
        """The number of ranks among which a step's examples are divided."""
        return self.world_size // self.stages

    @property
    def is_distributed(self) -> bool:
        """Return whether the run needs a process group, as FSDP and ZeRO-2 do even on one device."""
        return self.world_size > 1 or self.strategy in ("fsdp", "zero2")

    @property
    def holds_unsharded_gradients(self) -> bool:
        """Whether FSDP reduces once a step. It would accumulate bf16 weights' gradients in bf16, never in fp32."""
        sums_in_fp32 = self.has_bf16_weights and self.gradient_sum == "fp32"
        return self.strategy == "fsdp" and self.fsdp_reduce_once and not sums_in_fp32

    @property
    def has_bf16_weights(self) -> bool:
        """Return whether the trained weights are bf16, which only stochastic rounding makes safe, and not fp32."""
        return (self.method, self.precision, self.optimizer) == ("full", "bf16", "fused")

    def strategy_rules(self) -> list[Rule]:
        """Return the rules that tie the set-up's keys together. The planner uses them to discard candidates."""
        is_fsdp = self.strategy == "fsdp"
        is_zero2 = self.strategy == "zero2"
        is_pipeline = self.strategy == "pipeline"
        is_replicated = not (is_fsdp or is_zero2 or is_pipeline)
        has_8bit_base = self.method == "qlora" and self.quant.bits == 8
        has_8bit_optimizer = "8bit" in self.optimizer
        streams = bool(self.stream_layers)
        samples, title = self.objective_info.samples_replies, self.objective_info.title
        return [
            (self.method == "head" and not self.is_encoder, "Only an encoder takes a head.", "model=auto"),
            (self.is_encoder and self.method == "qlora", "An encoder is too small to need QLoRA.", "method=lora"),
            (self.is_encoder and self.is_distributed, "An encoder trains on one device.", "strategy=single"),
            (samples and not is_replicated, f"{title} samples from a whole model on each device.", "strategy=ddp"),
            (samples and streams, f"{title} would stream every layer for each token.", "stream_layers=false"),
            (self.strategy == "single" and self.world_size > 1, "strategy=single uses one device.", "strategy=ddp"),
            (self.cpu_offload and not is_fsdp, "Only FSDP offloads to the CPU.", "strategy=fsdp"),
            (is_fsdp and has_8bit_base, "FSDP cannot split 8-bit weights.", "quant.bits=4"),
            (is_fsdp and has_8bit_optimizer, "bitsandbytes' optimizers cannot step FSDP's shards.", "optimizer=fused"),
            (is_pipeline and self.world_size == 1, "A pipeline needs two devices or more.", "strategy=single"),
            (is_pipeline and has_8bit_base, "A pipeline cannot load 8-bit weights.", "quant.bits=4"),
            (is_zero2 and self.optimizer != "torch", "DeepSpeed handles its own optimizer.", "optimizer=torch"),
            (is_zero2 and has_8bit_base, "DeepSpeed cannot train around 8-bit weights.", "quant.bits=4"),
            (streams and self.method == "full", "Only frozen layers can be streamed.", "method=lora"),
            (streams and not is_replicated, "Only a replicated model's layers can be streamed.", "strategy=ddp"),
            (streams and has_8bit_base, "8-bit layers cannot be streamed.", "quant.bits=4"),
            (self.quant.experts and has_8bit_base, "Experts are quantised to 4 bits only.", "quant.bits=4"),
            (
                self.method != "full" and bool(self.lora.expert_rank and self.lora.dropout),
                "peft's adapters on experts take no dropout.",
                "lora.dropout=0",
            ),
        ]

    def check_objective(self) -> None:
        """Raise an error if another key does not suit the objective. This needs no plan."""
        info = self.objective_info
        needs_reward = info.samples_replies and not self.reward
        has_other_task = not info.imitates_replies and not self.task_info.has_free_replies
        rules: list[Rule] = [
            (needs_reward, f"{info.title} needs a reward.", f"reward to {REWARD_FORMS}"),
            (info.learns_preferences and self.beta == 0, "With a beta of 0, no preference is learnt.", "beta=0.1"),
            (has_other_task, f"task={self.task} is trained by SFT.", "task=chat"),
        ]
        for key in sorted({key for other in OBJECTIVES.values() for key in other.keys}.difference(info.keys)):
            users = [other for other in OBJECTIVES.values() if key in other.keys]
            cause = f"Only {join_words([one.title for one in users])} can have {key}."
            remedy = f"objective={join_words([one.name for one in users], 'or')}, or leave {key} unset"
            rules.append((getattr(self, key) != Spec.model_fields[key].default, cause, remedy))
        _require(rules)

    def check_consistency(self) -> None:
        """Raise an error if two keys conflict, whatever the hardware and the model. The planner must have run."""
        self.check_objective()
        objective = self.objective_info
        rules: list[Rule] = [
            *self.strategy_rules(),
            ("beta" in objective.keys and self.beta is None, "The objective needs a beta.", "beta=0.1"),
            (objective.samples_replies and not self.max_reply_tokens, "Replies need a limit.", "max_reply_tokens=256"),
            (
                self.optimizer_state == "bf16" and self.optimizer != "fused",
                f"optimizer_state=bf16 needs stochastic rounding, which optimizer={self.optimizer} lacks.",
                "optimizer_state=fp32",
            ),
            (
                self.machines > 1 and not (self.main_address and self.main_port),
                "Several machines need main_address and main_port.",
                "both to the first machine's",
            ),
            (
                # Where the planner found too few examples to hold any out, it has warned, and the run may go on.
                bool(self.early_stopping) and not self.has_held_out_data and "eval_fraction" in self.set_by_user,
                "early_stopping watches the held-out loss, and nothing is held out.",
                "eval_fraction above 0",
            ),
        ]
        _require(rules)

    @property
    def objective_info(self) -> ObjectiveInfo:
        return OBJECTIVES[self.objective]

    @property
    def task_info(self) -> TaskInfo:
        """Until the task is recognised, it is taken to be chat."""
        return TASKS[self.task] if self.task else CHAT

    @property
    def requested_task(self) -> str | None:
        """The task, or None if it is still to be recognised. Preferences and rewards are always about free replies."""
        return self.task or (None if self.objective_info.imitates_replies else CHAT.name)

    @property
    def reads_annotations(self) -> bool:
        """Whether offsets, tags and one-hot columns are read as spans and as lists of labels."""
        info = self.task_info
        is_for_another_task = info.keeps_json or (self.task is not None and "task" in self.set_by_user)
        return info.has_label_sets or info.tags_words or not is_for_another_task

    @property
    def has_held_out_data(self) -> bool:
        return bool(self.eval_fraction or self.eval_data)

    @property
    def may_return_to_best(self) -> bool:
        """Whether the result may be an earlier step than the last."""
        return self.result == "best" or (bool(self.early_stopping) and "result" not in self.set_by_user)

    @property
    def searches_learning_rate(self) -> bool:
        return self.search and "learning_rate" not in self.set_by_user

    @property
    def writes_replay_ahead(self) -> bool:
        """Whether all general examples precede step 1: a full run loses its base, and a budget counts only steps."""
        return self.method == "full" or bool(self.time_budget_minutes)

    def replay_examples(self, own_examples: int) -> int:
        """Return how many general examples go with this many of the data's own."""
        return round(own_examples * self.replay / (1 - self.replay))

    def check_max_length(self, model_limit: int | None) -> None:
        """Raise an error if `max_length` exceeds the model's context length."""
        if model_limit and self.max_length and self.max_length > model_limit:
            raise InputError(
                "max_length is past the model's limit",
                f"The model handles {model_limit:,} tokens, and max_length is {self.max_length:,}.",
                "Lower max_length, or leave it unset.",
            )

    def sampled_count(self, examples: int) -> int:
        """Return how many of the data's examples `data_fraction` keeps."""
        return max(1, round(examples * self.data_fraction))

    def total_steps(self, train_examples: int) -> int:
        """Return the number of optimizer steps in the whole run."""
        steps_per_epoch = ceil_div(train_examples, self.batch_size)
        return self.max_steps or max(1, round(self.epochs * steps_per_epoch))

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.method == "qlora" or self.optimizer in ("8bit", "paged_8bit")

    def uses_selective_recomputation(self, on_cpu: bool) -> bool:
        """Return whether element-wise results are recomputed in the backward pass.

        That costs host time, so a GPU does it only when it is short of memory.
        """
        return self.forward != "plain" and (on_cpu or bool(self.activation_checkpointing))

    def checkpointed_layers(self, layers: int) -> int:
        """Return how many of the model's layers use activation checkpointing."""
        return layers if self.activation_checkpointing is True else min(layers, int(self.activation_checkpointing))

    def streamed_layers(self, layers: int) -> int:
        """Return how many of the model's layers are streamed."""
        return layers if self.stream_layers is True else min(layers, int(self.stream_layers))


def _require(rules: Iterable[Rule]) -> None:
    for is_broken, cause, remedy in rules:
        if is_broken:
            raise InputError("These settings do not go together", cause, f"Set {remedy}.")


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"lora": {"rank": 8}}` into `{"lora.rank": 8}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[str(key)] = value
    return flat


def declared_key(key: str) -> str:
    """Return the name under which a key is declared in `KEY_INFO`."""
    section, _, name = key.partition(".")
    return f"{section}.*" if section in _OPEN_SECTIONS and name else key


def is_data_revision_key(key: str) -> bool:
    """Return whether a key selects the commit of a Hub dataset, also that of one source in a mix."""
    return key.rpartition(".")[2] in ("data_revision", "eval_revision")


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Split `KEY=VALUE` pairs. Values stay text until the key's own type reads them, so a prompt "007" survives."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError("Invalid setting", f"'{assignment}' has no '='.", "Write it as --set KEY=VALUE.")
        settings[key.strip()] = value
    return settings


def _describe_unknown_key(key: str) -> str:
    nearest = [known for known in KEYS if known.endswith(f".{key}")] or difflib.get_close_matches(key, KEYS, 1, 0.4)
    return f"There is no key '{key}'." + (f" Did you mean '{nearest[0]}'?" if nearest else "")


def _describe_invalid_values(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for detail in error.errors():
        path = [str(part) for part in detail["loc"]]
        key = ".".join(path[:2]) if ".".join(path[:2]) in KEYS else path[0]
        given = "is missing" if detail["type"] == "missing" else f"is {detail['input']!r}"
        why = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        problems.setdefault(key, f"{key} {given}: {why[0].lower()}{why[1:]}.")
    return " ".join(problems.values())


def _declared_keys(section: type[_Section], prefix: str = "") -> Iterator[tuple[str, KeyInfo]]:
    """Yield each dotted key of a section with its declaration. A field that lacks one is an error at import."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, _Section):
            yield from _declared_keys(type(field.default), f"{name}.")
        elif name != "set_by_user":
            (info,) = (item for item in field.metadata if isinstance(item, KeyInfo))
            yield f"{name}.*" if name in _OPEN_SECTIONS else prefix + name, info


KEY_INFO = dict(_declared_keys(Spec))
KEYS = tuple(KEY_INFO)

SOURCE_KEYS = tuple(
    key for key, info in KEY_INFO.items() if info.resets_with_data and key not in ("task", "objective", "reward")
)
"""These keys say how one source is read."""

LEARNING_KEYS = tuple(key for key, info in KEY_INFO.items() if info.on_resume == "compared")
"""Together with the data, these fix what a run learns, so they cannot change once it has a checkpoint."""

RESUME_KEYS = tuple(key for key, info in KEY_INFO.items() if info.on_resume == "changeable")
"""These keys do not change what any step learns, so a run may go on with other values."""
