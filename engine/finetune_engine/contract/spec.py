"""The spec: every setting of a run, and which of them the user chose."""

import datetime
import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from finetune_engine.contract.errors import InputError

Method = Literal["full", "lora", "qlora"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Optimizer = Literal["fused", "torch", "8bit", "paged_8bit"]
ForwardPath = Literal["packed", "padded", "plain"]
Storage = Literal["fp32", "bf16"]
StrategyName = Literal["single", "ddp", "fsdp", "zero2"]

METHOD_NAMES: dict[Method, str] = {"full": "Full", "lora": "LoRA", "qlora": "QLoRA"}
STRATEGY_NAMES: dict[StrategyName, str] = {"single": "One device", "ddp": "DDP", "fsdp": "FSDP", "zero2": "ZeRO-2"}


def _digits_as_int(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _comma_separated(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [name for part in value.strip("[]").split(",") if (name := part.strip(" '\""))]


def _names_or_none(value: object) -> object:
    return () if value in ("none", None) else _comma_separated(value)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Columns(_Section):
    prompt: str | None = None
    response: str | None = None
    context: str | None = None
    text: str | None = None
    text_if_present: str | None = None
    header: bool | None = None


class Lora(_Section):
    rank: int = Field(16, gt=0, le=2**16)
    alpha: float = Field(32, gt=0)
    dropout: float = Field(0, ge=0, lt=1)
    targets: Annotated[tuple[str, ...], BeforeValidator(_comma_separated), Field(min_length=1)] = ("all-linear",)


class Quant(_Section):
    bits: Annotated[Literal[4, 8], BeforeValidator(_digits_as_int)] = 4
    double: bool = True


class Spec(_Section):
    """A request holds the user's keys over these defaults; the planner then fills in the others."""

    model: str = Field(min_length=1)
    revision: str | None = None
    trust_remote_code: bool = False

    data: str | None = None
    data_config: str | None = None
    data_split: str | None = None
    columns: Columns = Columns()
    system_prompt: str | None = None
    template_date: datetime.date = Field(default_factory=datetime.date.today)
    max_length: int | None = Field(None, ge=2)
    data_fraction: float = Field(1, gt=0, le=1)
    eval_fraction: float = Field(0, ge=0, lt=1)
    eval_data: str | None = None
    eval_split: str | None = None

    method: Method = "lora"
    lora: Lora = Lora()
    quant: Quant = Quant()

    learning_rate: float = Field(2e-4, gt=0)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: NonNegativeInt = 0
    epochs: float = Field(1, gt=0, le=10**6)
    max_steps: int | None = Field(None, gt=0, le=10**9)
    batch_size: int = Field(16, gt=0, le=10**6)
    seed: int = Field(0, ge=0, lt=2**32)
    weight_decay: float = Field(0, ge=0)
    max_grad_norm: float = Field(1, ge=0)

    strategy: StrategyName = "single"
    devices: PositiveInt = 1
    machines: PositiveInt = 1
    main_address: str | None = None
    main_port: int | None = Field(None, gt=0, lt=2**16)
    cpu_offload: bool = False
    precision: Precision = "fp32"
    optimizer: Optimizer = "fused"
    optimizer_state: Storage = "fp32"
    gradient_sum: Storage = "fp32"
    forward: ForwardPath = "packed"
    micro_batch_tokens: PositiveInt = 2048
    activation_checkpointing: Annotated[bool | NonNegativeInt, BeforeValidator(_digits_as_int)] = False

    eval_every_steps: PositiveInt | None = None
    save_every_steps: PositiveInt | None = None
    save_every_minutes: float = Field(10, gt=0)
    keep_checkpoints: PositiveInt = 2
    eval_samples: int = Field(3, ge=0, le=16)
    early_stopping: PositiveInt | None = None
    report_to: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(_names_or_none)] = ()

    set_by_user: tuple[str, ...] = ()

    @classmethod
    def request(cls, settings: Mapping[str, Any]) -> Self:
        """The spec that holds just what a user asked for, given by dotted keys."""
        return cls.from_keys(settings, set_by_user=tuple(settings))

    @classmethod
    def from_keys(cls, settings: Mapping[str, Any], set_by_user: Iterable[str]) -> Self:
        """Check dotted keys and their values, and report every mistake at once."""
        if unknown := [_name_unknown(key) for key in settings if key not in KEYS]:
            raise InputError("Unknown setting", " ".join(unknown), "Correct the key; docs/settings.md lists them all.")
        nested: dict[str, Any] = {"set_by_user": tuple(dict.fromkeys(set_by_user))}
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        try:
            return cls.model_validate(nested)
        except ValidationError as error:
            raise InputError("Invalid setting", _name_invalid(error), "Correct the value and try again.") from None

    def by_key(self) -> dict[str, Any]:
        """Every setting under its dotted key, as JSON values."""
        return flatten(self.model_dump(mode="json", exclude={"set_by_user"}))

    def replace(self, changes: Mapping[str, Any]) -> Self:
        return self.from_keys(self.by_key() | dict(changes), self.set_by_user)

    @property
    def world_size(self) -> int:
        return self.devices * self.machines

    @property
    def is_distributed(self) -> bool:
        """FSDP and ZeRO-2 run in a process group even on one device."""
        return self.world_size > 1 or self.strategy in ("fsdp", "zero2")

    @property
    def has_bf16_weights(self) -> bool:
        """Whether the trained weights are bf16. Only stochastic rounding makes that safe; all others are fp32."""
        return (self.method, self.precision, self.optimizer) == ("full", "bf16", "fused")

    def check_max_length(self, model_limit: int | None) -> None:
        if model_limit and self.max_length and self.max_length > model_limit:
            raise InputError(
                "max_length is past the model's limit",
                f"The model handles {model_limit:,} tokens, and max_length is {self.max_length:,}.",
                "Lower max_length, or leave it unset.",
            )

    def sampled(self, examples: int) -> int:
        """How many of the data's examples `data_fraction` keeps."""
        return max(1, round(examples * self.data_fraction))

    def total_steps(self, train_examples: int) -> int:
        steps_per_epoch = -(-train_examples // self.batch_size)
        return self.max_steps or max(1, round(self.epochs * steps_per_epoch))

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.method == "qlora" or self.optimizer in ("8bit", "paged_8bit")

    def uses_selective_recomputation(self, on_cpu: bool) -> bool:
        """Return whether element-wise results are recomputed. That costs host time, so a GPU does it only if short."""
        return self.forward != "plain" and (on_cpu or bool(self.activation_checkpointing))

    def checkpointed_layers(self, layers: int) -> int:
        return layers if self.activation_checkpointing is True else min(layers, int(self.activation_checkpointing))


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"lora": {"rank": 8}}` into `{"lora.rank": 8}`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[str(key)] = value
    return flat


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Split `KEY=VALUE` pairs. Values stay text until the key's own type reads them, so a prompt "007" survives."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError("Invalid setting", f"'{assignment}' has no '='.", "Write it as --set KEY=VALUE.")
        settings[key.strip()] = value
    return settings


def _name_unknown(key: str) -> str:
    nearest = [known for known in KEYS if known.endswith(f".{key}")] or difflib.get_close_matches(key, KEYS, 1, 0.4)
    return f"There is no key '{key}'." + (f" Did you mean '{nearest[0]}'?" if nearest else "")


def _name_invalid(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for detail in error.errors():
        path = [str(part) for part in detail["loc"]]
        key = ".".join(path[:2]) if ".".join(path[:2]) in KEYS else path[0]
        given = "is missing" if detail["type"] == "missing" else f"is {detail['input']!r}"
        problems.setdefault(key, f"{key} {given}: {detail['msg'][0].lower()}{detail['msg'][1:]}.")
    return " ".join(problems.values())


KEYS = tuple(Spec(model="any").by_key())

LEARNING_KEYS = (
    *("revision", "method", "lora.rank", "lora.alpha", "lora.dropout", "lora.targets", "quant.bits", "quant.double"),
    *("learning_rate", "schedule", "warmup_steps", "epochs", "max_steps", "batch_size", "seed"),
    *("weight_decay", "max_grad_norm", "precision", "optimizer", "optimizer_state"),
)
"""With the data, these fix what a run learns, so they cannot change once it has a checkpoint."""

RESUME_KEYS = (
    *("strategy", "devices", "machines", "main_address", "main_port", "cpu_offload"),
    *("forward", "micro_batch_tokens", "activation_checkpointing", "gradient_sum"),
    *("eval_every_steps", "eval_samples", "save_every_steps", "save_every_minutes", "keep_checkpoints", "report_to"),
)
"""These change time and memory only, so a run may go on with other values."""
