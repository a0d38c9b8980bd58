"""Writes the model card. It may be published, so it names files without their folders and quotes no example."""

import math
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import yaml
from pydantic import AliasPath, Field, JsonValue

from finetune_engine.contract import events
from finetune_engine.contract.errors import redact
from finetune_engine.contract.export import llama_cpp_command
from finetune_engine.contract.objectives import SFT, Reward
from finetune_engine.contract.run_folder import NOTE_FILE, Ancestor, RunFolder, ancestors_of
from finetune_engine.contract.score_labels import SCORE_LABELS
from finetune_engine.contract.spec import LEARNING_KEYS, METHOD_NAMES, Spec
from finetune_engine.util.disk import JsonRecord, replace_text
from finetune_engine.util.units import escape_controls, format_duration, format_parameters

ModelForm = Literal["result", "adapter", "merged", "gguf", "onnx"]
"""What the card lies beside: the run's own `model/`, or one of its exports."""
_CAUSAL_CLASS = "AutoModelForCausalLM"


class _Note(JsonRecord):
    """This and the next records hold what the card shows of a run's files. It is written even without them."""

    step: int | None = None
    data_format: str | None = None
    has_chat_template: bool = False
    auto_class: str = _CAUSAL_CLASS


class _Plan(JsonRecord):
    license: str | None = Field(default=None, validation_alias=AliasPath("model", "license"))
    parameters: int | None = Field(default=None, validation_alias=AliasPath("model", "parameters"))
    examples: int | None = Field(default=None, validation_alias=AliasPath("workload", "examples"))
    tokens: int | None = Field(default=None, validation_alias=AliasPath("workload", "tokens"))
    trained_tokens: int | None = Field(default=None, validation_alias=AliasPath("workload", "trained_tokens"))


class _Evaluation(JsonRecord):
    step: int
    data: str | None = None
    rows: int | None = None
    summary: str = ""
    base_name: str = "Base"
    base: dict[str, JsonValue] = Field(default_factory=dict)
    tuned: dict[str, JsonValue] = Field(default_factory=dict)
    notices: list[str] = Field(default_factory=list)


def is_local(source: str) -> bool:
    """Return whether a spec's model or data is on this machine, and not on the Hub."""
    return source.startswith(("/", ".", "~")) or Path(source).exists()


def write_card(folder: RunFolder, target: Path, form: ModelForm, auto_class: str | None = None) -> None:
    """Write `target`/README.md from whichever of the run's records there are. `auto_class` loads an export."""
    spec = folder.read_spec() if folder.spec_file.exists() else None
    # While a run saves, model/ still has the note of the result that is about to be replaced.
    note = _Note.read(target / NOTE_FILE) or _Note.read(folder.model_dir / NOTE_FILE) or _Note()
    note.auto_class = auto_class or note.auto_class
    plan = _Plan.read(folder.plan_file) or _Plan()
    history = events.EventReader(folder.events_file).read()
    start = next((event for event in reversed(history) if isinstance(event, events.Start)), None)
    is_adapter = form in ("result", "adapter") and spec is not None and spec.method != "full" and not spec.is_encoder

    is_head = spec is not None and spec.method == "head"
    start = None if is_head else start
    results = [_candidates_table(history), "" if is_head else _training_results(history, start, note.step)]
    evaluation = _Evaluation.read(folder.eval_file)
    if evaluation and evaluation.step == note.step:
        results.append(_evaluation_results(evaluation))
    sections = {
        "Base model": _base_section(spec, plan, ancestors_of(folder)),
        "Data": _data_section(spec, plan, start, note.data_format),
        "Settings": _settings_section(spec) if spec else "",
        "Results": _paragraphs(*results),
        "How to load it": _encoder_section(form)
        if spec and spec.is_encoder
        else _loading_section(spec, form, is_adapter, note),
    }
    method = f" ({METHOD_NAMES[spec.method]})" if spec else ""
    saved_as = {"merged": ", as standalone weights", "gguf": ", as a GGUF file"}.get(form, "")
    card = _paragraphs(
        f"---\n{_front_matter(spec, form, is_adapter)}---",
        f"# {_inline_code(_public_name(spec.model))}, fine-tuned" if spec else "# A fine-tuned model",
        f"Trained with finetune-tui{method}{saved_as}.",
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    )
    replace_text(target / "README.md", escape_controls(redact(card)) + "\n")


def _front_matter(spec: Spec | None, form: ModelForm, is_adapter: bool) -> str:
    """Return the Hub's metadata. It has no licence: the Hub rejects unknown names, and the owner must choose one."""
    metadata = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    if spec and spec.is_encoder:
        metadata["pipeline_tag"] = "token-classification" if spec.task_info.tags_words else "text-classification"
    if form == "gguf":
        metadata["library_name"] = "gguf"
    if spec and not is_local(spec.model):
        metadata["base_model"] = spec.model
    return yaml.safe_dump({**metadata, "tags": ["finetune-tui"]})


def _base_section(spec: Spec | None, plan: _Plan, ancestors: list[Ancestor]) -> str:
    items = {}
    if spec:
        name = _inline_code(_public_name(spec.model))
        items["Name"] = f"{name} (a local folder)" if is_local(spec.model) else name
        if spec.revision:
            items["Revision"] = _inline_code(spec.revision)
    if plan.parameters:
        items["Parameters"] = format_parameters(plan.parameters)
    unknown_licence = "not recorded; look it up before you share this model"
    items["Licence"] = _inline_code(plan.license) if plan.license else unknown_licence
    earlier_sources = dict.fromkeys(_public_name(source) for ancestor in ancestors for source in ancestor.data)
    items["Trained before, by earlier runs, on"] = ", ".join(map(_inline_code, earlier_sources))
    return _bullet_list(items)


def _data_section(spec: Spec | None, plan: _Plan, start: events.Start | None, data_format: str | None) -> str:
    names = {
        "Source": ", ".join(map(_public_name, spec.source_paths)) if spec else None,
        "Held-out source": _public_name(spec.eval_data) if spec and spec.eval_data else None,
        "Format": data_format,
    }
    counts = {
        "Training examples": start.train_examples if start else plan.examples,
        "Held-out examples": start.eval_examples if start else None,
        "Tokens": plan.tokens,
        "Tokens trained on": plan.trained_tokens,
    }
    items = {label: _inline_code(name) for label, name in names.items() if name}
    items |= {label: f"{count:,}" for label, count in counts.items() if count}
    return _bullet_list(items)


def _settings_section(spec: Spec) -> str:
    """List the settings that decided what was learnt, without those that this run did not use."""
    if spec.method == "head":
        return ""
    values = spec.by_key() | {"lora.targets": ",".join(spec.lora.targets)}
    omitted_prefixes = ["revision"]  # The base model's section has it.
    if spec.method == "full":
        omitted_prefixes.append("lora.")
    if spec.method != "qlora":
        omitted_prefixes.append("quant.")
    if spec.max_steps:
        omitted_prefixes.append("epochs")
    optional_keys = ("search", "replay", "prompt_dropout", "prompt_loss_weight", "time_budget_minutes")
    omitted_prefixes += [key for key in optional_keys if not values[key]]
    if spec.objective_info is SFT:
        omitted_prefixes.append("objective")
    if spec.reward is None:
        omitted_prefixes.append("group_size")
    elif (reward := Reward.parse(spec.reward)).path:
        values["reward"] = str(reward._replace(path=Path(reward.path).name))
    keys = [key for key in (*LEARNING_KEYS, "max_length") if not key.startswith(tuple(omitted_prefixes))]
    return _bullet_list({key: _inline_code(str(values[key])) for key in keys if values[key] is not None})


def _training_results(history: list[events.Event], start: events.Start | None, saved_step: int | None) -> str:
    """Summarise training up to the step that was saved. For a long run, `history` has only a sample of the steps."""
    limit = math.inf if saved_step is None else saved_step
    steps = {event.step: event for event in history if isinstance(event, events.Step) and event.step <= limit}
    held_out = {event.step: event for event in history if isinstance(event, events.Eval) and event.step <= limit}
    if not steps:
        return ""
    last_step = max(steps)
    mean_seconds = statistics.fmean(event.seconds for event in steps.values())
    losses = {"Training loss": _first_and_last(steps), "Held-out loss": _first_and_last(held_out)}
    ends = sorted({min(held_out), max(held_out)}) if held_out else []
    return _bullet_list(
        {
            "Steps": f"{last_step:,} of {start.total_steps:,}" if start else f"{last_step:,}",
            "Time in those steps": format_duration(last_step * mean_seconds),
            **({} if "reward" in steps[last_step].metrics else losses),  # GRPO's loss says nothing of its progress.
            **{f"Held out at step {step:,}": events.format_metrics(held_out[step].metrics) for step in ends},
        }
    )


def _candidates_table(history: list[events.Event]) -> str:
    """List what an encoder run has tried. Each model has a licence of its own."""
    candidates = {(one.model, one.method): one for one in history if isinstance(one, events.Candidate)}.values()
    rows = [f"| {_safe_text(one.name)} | {one.method} | {one.score_text} | {one.rows:,} |" for one in candidates]
    return "\n".join(["| Candidate | Method | Score | Rows |", "|---|---|---|---|", *rows]) if rows else ""


def _encoder_section(form: ModelForm) -> str:
    if form == "result":
        return "`finetune-tui export` adds the script that answers texts with these files."
    usage = (
        'from predict import Predictor\n\nresults = Predictor.load(".").predict(["A text"])  # Or [("One", "Other")]'
    )
    return _paragraphs(
        "Run `pip install -r requirements.txt`, and use predict.py. head.json names the encoders and the labels.",
        _code_block(usage, "python"),
        (
            "If there is a modules.json, `SentenceTransformer(folder).encode(texts)` gives the logits of those labels. "
            "With a joined.py, that takes `trust_remote_code=True`."
        )
        * (form != "onnx"),
    )


def _first_and_last(by_step: Mapping[int, events.Step | events.Eval]) -> str:
    steps = sorted({min(by_step), max(by_step)}) if by_step else []
    return ", ".join(f"{events.format_number(by_step[step].loss)} at step {step:,}" for step in steps)


def _evaluation_results(report: _Evaluation) -> str:
    """Return the evaluation's summary, a table of the base's and the tuned model's scores, and its notices."""
    rows = []
    for key, (label, number_format) in SCORE_LABELS.items():
        base, tuned = (_format_score(scores, key, number_format, report.rows) for scores in (report.base, report.tuned))
        if (base, tuned) != ("n/a", "n/a"):
            rows.append(f"| {label} | {base} | {tuned} |")
    if not rows:
        return ""
    source = f" of {_safe_text(_public_name(report.data))}" if report.data else ""
    heading = f"On {report.rows:,} rows{source}" if report.rows else "Measure"
    table = "\n".join([f"| {heading} | {_safe_text(report.base_name)} | Tuned |", "|---|---|---|", *rows])
    return _paragraphs(_safe_text(report.summary), table, *map(_safe_text, report.notices))


def _format_score(scores: Mapping[str, JsonValue], key: str, number_format: str, rows: int | None) -> str:
    """Return one score, with its sample size if that is not all the rows."""
    score = scores.get(key)
    if not (isinstance(score, int | float) and math.isfinite(score)):
        return "n/a"
    sizes = scores.get("sample_sizes")
    size = sizes.get(key, rows) if isinstance(sizes, dict) else rows
    return format(score, number_format) + ("" if size == rows else f" (on {size})")


def _loading_section(spec: Spec | None, form: ModelForm, is_adapter: bool, note: _Note) -> str:
    is_text = note.data_format == "text" and not note.has_chat_template
    if form == "gguf":
        command = llama_cpp_command(Path("model.gguf"), is_text)
        parts = [_code_block(f"{command}\n\nollama create my-model -f Modelfile\nollama run my-model", "sh")]
    else:
        trust = ", trust_remote_code=True" if spec and spec.trust_remote_code else ""
        lines = [
            "import peft\nimport transformers" if is_adapter else "import transformers",
            "",
            'source = "."  # This folder, or its name on the Hub',
            *_model_lines(is_adapter, note.auto_class, trust),
            f"tokenizer = transformers.AutoTokenizer.from_pretrained(source{trust})",
            f"generation_config = transformers.GenerationConfig.from_pretrained(source{trust})",
        ]
        advice = (
            "Pass `generation_config` to `generate`: it has the end token, and the greedy decoding that the scores are "
            "for. In another program, set the temperature to 0."
        )
        parts = [_code_block("\n".join(lines), "python"), advice]
    if is_text:
        parts.append("The model continues plain text, and was not trained to chat.")
    elif spec and spec.system_prompt:
        parts += ["It was trained with this system prompt:", _code_block(spec.system_prompt, "text")]
        if form == "result":
            parts.append("Send it as the first message. An export has it in its chat template.")
    return _paragraphs(*parts)


def _model_lines(is_adapter: bool, auto_class: str, trust: str) -> list[str]:
    """Return the Python that loads the model."""
    if is_adapter and auto_class == _CAUSAL_CLASS:
        return [f"model = peft.AutoPeftModelForCausalLM.from_pretrained(source{trust})"]
    if is_adapter:
        return [
            "config = peft.PeftConfig.from_pretrained(source)",
            "base, revision = config.base_model_name_or_path, config.revision",
            f"model = transformers.{auto_class}.from_pretrained(base, revision=revision{trust})",
            "model = peft.PeftModel.from_pretrained(model, source)",
        ]
    return [f"model = transformers.{auto_class}.from_pretrained(source{trust})"]


def _public_name(source: str) -> str:
    """Return a Hub id as it is, and only the last part of a path or a URL."""
    is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not is_local(source)
    return source if is_hub_id else Path(source.partition("?")[0] if "://" in source else source).name


def _safe_text(text: str) -> str:
    """Return text on one line, with the folders cut from its paths and its Markdown characters escaped."""
    text = re.sub(r"(?<![\w/])~?/(?:[^/\s]+/)+", "", " ".join(text.split()))
    return re.sub(r"[\\`*_\[\]<>#|&~]", r"\\\g<0>", text)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _bullet_list(items: Mapping[str, str]) -> str:
    return "\n".join(f"- {label}: {value}" for label, value in items.items() if value)


def _inline_code(text: str) -> str:
    fence = _fence(text, min_length=1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _code_block(text: str, language: str) -> str:
    fence = _fence(text, min_length=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, min_length: int) -> str:
    """Return more backticks than stand together anywhere in the text, so that the text cannot close its own fence."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
