"""Defines what the worker finds out about a model and about data, in a form that needs no heavy library to read."""

from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from finetune_engine.contract.errors import InputError
from finetune_engine.util.units import plural

IGNORE_INDEX = -100
"""The label of a token that is masked from the loss."""

QuantisedFormat = Literal["bitsandbytes 4-bit", "MXFP4", "FP8"]


class _Report(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class LinearGroup(_Report):
    """Describes the linear layers that share a name and a shape, such as every `q_proj`."""

    name: str
    inputs: int
    outputs: int
    count: int
    can_be_quantised: bool
    """bitsandbytes is not given subclasses of a linear layer, such as Falcon's."""
    can_be_adapted: bool = True
    """Whether LoRA may be applied. It is not to a vision encoder's layers, for example."""

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.count

    @property
    def is_in_attention(self) -> bool:
        return "attn" in self.name or "attention" in self.name


class LayerDims(_Report):
    """Holds the sizes, in elements, of the activations that an average decoder layer computes for one token."""

    heads: int
    query_width: int
    key_width: int
    inner_width: int
    """The MLP's intermediate size. In a mixture of experts, it is the sum over a token's experts."""
    is_gated: bool = True
    activation_copies: int = 1
    """How many tensors of the inner width the activation function keeps."""
    fused_norm_width: int = 0
    """The summed sizes of the norms that run as one kernel."""
    plain_norm_width: int
    """The summed sizes of the norms that are written as separate torch operations."""
    has_plain_pre_norms: bool = True
    """Whether attention and the MLP take their input from such an unfused RMS norm."""
    holds_scores: bool = False
    """Whether attention keeps its whole matrix of scores."""
    caps_scores: bool = True
    """Whether such scores are soft-capped, which keeps another copy."""
    experts_per_token: int = 0
    """A dense model has 0 experts."""
    idle_parameters: int = 0
    """The parameters of the experts that a token does not visit, summed over the whole model."""
    recurrent_width: int = 0
    """The size of linear attention's output. It and attention's sizes count as 0 in a layer of the other kind."""
    recurrent_saved_width: int = 0
    """What a short convolution or linear attention keeps in the compute dtype, apart from linear layers' inputs."""
    recurrent_state_size: int = 0
    """The size of the state that such a layer carries along a sequence."""


class ModelFacts(_Report):
    """Holds all that the planner needs to know about a model. It comes from the config, without the weights."""

    name: str
    revision: str | None
    architecture: str
    parameters: int
    embedding_parameters: int
    """The parameters of the embeddings, any for each layer included, and of the output head unless it is tied."""
    layers: int
    hidden_size: int
    vocab_size: int
    context_length: int | None
    linears: list[LinearGroup]
    experts: list[LinearGroup] = []
    """The experts' matrices that can be quantised and adapted. Each expert of each layer counts as one."""
    layer_dims: LayerDims
    is_tied: bool
    stored_width: int = 2
    """The bytes per weight in the model's files. The name is a field of `plan --json`."""
    stored_as: QuantisedFormat | None = None
    """The format of a checkpoint that was released quantised. `stored_width` is then that of its dequantised form."""
    can_stream: bool = True
    """Whether the layers can be loaded and streamed one by one, which layers that share weights cannot."""
    can_split: bool = True
    """Whether the layers can be divided among the stages of a pipeline."""
    can_keep_embedding_on_host: bool = False
    """Whether the input embedding is a plain table of its own, which a streamed model reads from host memory."""
    can_checkpoint: bool = True
    """Whether the architecture supports activation checkpointing. The name is a field of `plan --json`."""
    fastest_forward: Literal["packed", "padded", "plain"] = "packed"
    """The fastest forward path that the architecture is expected to take. The start-up probe may overrule it."""
    license: str | None = None
    lacks_weights: bool = False
    needs_download: bool = False
    is_encoder: bool = False

    def quantisable_parameters(self, with_experts: bool) -> int:
        groups = [*self.linears, *self.experts] if with_experts else self.linears
        return sum(group.parameters for group in groups if group.can_be_quantised)


class DroppedRow(_Report):
    """Names a row of the data that is not trained on, and says why."""

    row: int
    reason: str
    file: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}" if self.file else f"row {self.row}"


class Span(_Report):
    """Holds a stretch of an example's decoded tokens that are all trained, or all context."""

    text: str
    trained: bool


class ShownSequence(_Report):
    input_ids: list[int]
    labels: list[int]
    spans: list[Span]


class ShownExample(ShownSequence):
    """Holds one example as the user previews it: its source, its tokens, and which of them are trained."""

    row: int
    source: str | None = None
    """The name of its source, if the data has several."""
    messages: list[dict[str, Any]] | None = None
    text: str | None = None
    rejected: ShownSequence | None = None
    """In a preference pair, the same prompt with the rejected reply."""
    is_good: bool | None = None
    """For KTO, whether a reply that is not one of a pair is marked as good."""
    reference: str | None = None
    """For GRPO, the reply that the reward may read. The example's tokens are then only its prompt."""


class LengthBin(_Report):
    """Counts the sequences that, before truncation, are longer than the previous bin and at most `up_to` tokens."""

    up_to: int
    count: int


class LabelCount(_Report):
    label: str
    count: int


class SourceReport(_Report):
    """Describes how one of the data's sources was read."""

    name: str
    format: str
    columns: list[str]
    roles: dict[str, str]
    encoding: str | None
    rows_read: int
    rows_used: int
    example_count: int
    weighted_count: int
    """How many examples it gives to an epoch, after `data_weights` has repeated or sampled them."""


class DataReport(_Report):
    """Describes how the data was read, and what would be trained on."""

    format: str
    task: str = "chat"
    objective: str = "sft"
    suggested_objective: str | None = None
    """Where SFT would leave out the rejected or the bad replies, the objective that learns from them too."""
    labels: list[LabelCount] | None = None
    """A classification task's labels, from the commonest to the rarest."""
    base_chats: bool = True
    """Whether the base model already answers in its chat template, and so has such replies to forget."""
    complete: bool
    columns: list[str]
    roles: dict[str, str]
    encoding: str | None = None
    """The encoding of a single source's text files."""
    sources: list[SourceReport] = []
    revisions: dict[str, str] = {}
    """The commit that each Hub dataset was read at, under the spec key that pins a run to it."""
    needs_thinking: bool = False
    """Whether replies reason under a template whose thinking is off unless it is switched on."""
    rows_read: int
    rows_used: int
    dropped: list[DroppedRow]
    duplicates: int
    warnings: list[str]
    example_count: int
    rejected_count: int = 0
    """How many of the examples have a rejected reply that is trained on. The counts of tokens include those."""
    unit: Literal["tokens", "bytes"] = "tokens"
    """What the lengths count. For encoders it is bytes, since each has a tokenizer of its own."""
    tokens: int
    trained_tokens: int
    longest_reply: int = 0
    shared_fraction: float
    """The share of a typical step's tokens that repeat another example's prefix."""
    longest: int
    length_deviation: float
    max_length: int
    histogram: list[LengthBin]
    examples: list[ShownExample]

    def require_examples(self) -> None:
        if not self.example_count:
            raise nothing_to_train_on(self.dropped)

    def as_json(self) -> dict[str, Any]:
        """Return the JSON of `inspect`.

        An example holds `messages` or `text`, and a dropped row names its file only where there are several.
        """
        return self.model_dump(exclude_none=True, exclude={"complete"})

    def sample_prompts(self) -> list[str]:
        """Return the first user message of each shown example, where it fits on a line."""
        prompts = [
            next(message["content"] for message in example.messages if message["role"] == "user")
            for example in self.examples
            if example.messages
        ]
        return [prompt for prompt in dict.fromkeys(prompts) if prompt.isprintable() and 0 < len(prompt) < 500]

    def notices(self) -> list[str]:
        """Return the warnings, led by a line for each of the commonest reasons that rows were dropped for."""
        places: dict[str, list[str]] = {}
        for row in self.dropped:
            places.setdefault(row.reason, []).append(row.place)
        commonest = sorted(places.items(), key=lambda item: -len(item[1]))
        lines = []
        for reason, rows in commonest[:10]:
            listed = rows if len(rows) <= 5 else [*rows[:5], "…"]
            lines.append(f"Dropped {plural(len(rows), 'row')} ({', '.join(listed)}): {reason}.")
        if others := sum(len(rows) for _, rows in commonest[10:]):
            lines.append(f"Dropped {plural(others, 'row')} for other reasons; `inspect --json` lists them all.")
        return [*lines, *self.warnings]


def nothing_to_train_on(dropped: list[DroppedRow]) -> InputError:
    """Return the error for data whose rows were all dropped, with the commonest reason."""
    reason, count = Counter(row.reason for row in dropped).most_common(1)[0]
    first = next(row for row in dropped if row.reason == reason)
    return InputError(
        "No row can be trained on",
        f"Of {plural(len(dropped), 'row')}, {count:,} share one reason: {first.place} {reason}.",
        "Raise max_length." if "max_length" in reason else "`finetune-tui inspect` lists every row and its reason.",
    )


def no_weights(model: str) -> InputError:
    return InputError(
        "The model has no weights",
        f"{model} holds no model.safetensors or pytorch_model.bin.",
        "Give the Hub id or folder of the whole model; a config alone is only enough to plan.",
    )


def no_data() -> InputError:
    return InputError("No data was given", "A run needs examples to learn from.", "Add --data FILE.")
