"""The model card. It may be published, so it names files without their folders and quotes no example."""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any, Literal

import yaml

from finetune_engine.contract import events
from finetune_engine.contract.errors import redact
from finetune_engine.contract.run_folder import NOTE_FILE, RunFolder
from finetune_engine.contract.spec import LEARNING_KEYS, METHOD_NAMES, Spec
from finetune_engine.util.disk import replace_text
from finetune_engine.util.units import format_duration, format_parameters

Form = Literal["result", "merged", "gguf"]

_MEASURES = {
    "loss": ("Loss", ".4f"),
    "perplexity": ("Perplexity", ".2f"),
    "exact_match": ("Exact match", ".1%"),
    "stop_rate": ("Replies that stop by themselves", ".1%"),
    "general_loss": ("Loss on general text", ".4f"),
}


def is_local(source: str) -> bool:
    """Whether a spec's model or data is on this box, and not on the Hub."""
    return source.startswith(("/", ".", "~")) or Path(source).exists()


def write_card(folder: RunFolder, target: Path, form: Form) -> None:
    """Write `target`/README.md from whichever of the run's records there are."""
    spec = folder.read_spec() if folder.spec_file.exists() else None
    # While a run saves, model/ still has the note of the result that is about to be replaced.
    note = _read(target / NOTE_FILE) or _read(folder.model_dir / NOTE_FILE)
    plan, history = _read(folder.plan_file), events.EventReader(folder.events_file).read()
    start = next((event for event in reversed(history) if isinstance(event, events.Start)), None)
    is_adapter = form == "result" and spec is not None and spec.method != "full"
    evaluation = _read(folder.eval_file)
    if "step" not in note or evaluation.get("step") != note["step"]:
        evaluation = {}
    sections = {
        "Base model": _base(spec, plan.get("model") or {}),
        "Data": _data(spec, plan.get("workload") or {}, start, note),
        "Settings": _settings(spec),
        "Results": "\n\n".join(filter(None, [_training(history, start, note.get("step")), _evaluation(evaluation)])),
        "How to load it": _loading(spec, form, is_adapter, note.get("data_format") == "text"),
    }
    method = f" ({METHOD_NAMES[spec.method]})" if spec else ""
    what = {"result": "", "merged": ", as standalone weights", "gguf": ", as a GGUF file"}[form]
    parts = [
        f"---\n{_front_matter(spec, form, is_adapter)}---",
        f"# {_code(_name(spec.model))}, fine-tuned" if spec else "# A fine-tuned model",
        f"Trained with finetune-tui{method}{what}.",
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    ]
    replace_text(target / "README.md", redact("\n\n".join(parts)) + "\n")


def _front_matter(spec: Spec | None, form: Form, is_adapter: bool) -> str:
    """The licence is left out: the Hub refuses names that it does not know, and the choice is the owner's."""
    library = "gguf" if form == "gguf" else "peft" if is_adapter else "transformers"
    base = {"base_model": spec.model} if spec and not is_local(spec.model) else {}
    return yaml.safe_dump(
        {**base, "library_name": library, "pipeline_tag": "text-generation", "tags": ["finetune-tui"]}
    )


def _base(spec: Spec | None, model: dict[str, Any]) -> str:
    licence, parameters = model.get("license"), model.get("parameters")
    return _list(
        {
            "Name": spec and _code(_name(spec.model)) + " (a local folder)" * is_local(spec.model),
            "Revision": spec and spec.revision and _code(spec.revision),
            "Parameters": parameters and format_parameters(parameters),
            "Licence": _code(licence) if licence else "not recorded; look it up before you share this model",
        }
    )


def _data(spec: Spec | None, workload: dict[str, Any], start: events.Start | None, note: dict[str, Any]) -> str:
    counts = {
        "Training examples": start.train_examples if start else workload.get("examples"),
        "Held-out examples": start and start.eval_examples,
        "Tokens": workload.get("tokens"),
        "Tokens trained on": workload.get("trained_tokens"),
    }
    names = {
        "Source": spec and spec.data and _name(spec.data),
        "Held-out source": spec and spec.eval_data and _name(spec.eval_data),
        "Format": note.get("data_format"),
    }
    return _list({k: v and _code(v) for k, v in names.items()} | {k: v and f"{v:,}" for k, v in counts.items()})


def _settings(spec: Spec | None) -> str:
    if spec is None:
        return ""
    values = spec.by_key() | {"lora.targets": ",".join(spec.lora.targets)}
    unused = ("revision", *{"full": ("lora.", "quant."), "lora": ("quant.",), "qlora": ()}[spec.method])
    unused += ("epochs",) if spec.max_steps else ()
    keys = [key for key in (*LEARNING_KEYS, "max_length") if values[key] is not None and not key.startswith(unused)]
    return _list({key: _code(str(values[key])) for key in keys})


def _training(history: list[events.Event], start: events.Start | None, step: int | None) -> str:
    """Of a long run, `history` holds only a sample of the steps."""
    steps = {e.step: e for e in history if isinstance(e, events.Step) and (step is None or e.step <= step)}
    held_out = {e.step: e.loss for e in history if isinstance(e, events.Eval) and (step is None or e.step <= step)}
    if not steps:
        return ""

    def ends(losses: dict[int, float | None]) -> str:
        shown = sorted({min(losses), max(losses)}) if losses else []
        return ", ".join(f"{events.format_number(losses[at])} at step {at:,}" for at in shown)

    return _list(
        {
            "Steps": f"{max(steps):,}" + (f" of {start.total_steps:,}" if start else ""),
            "Time in those steps": format_duration(max(steps) * statistics.fmean(e.seconds for e in steps.values())),
            "Training loss": ends({at: event.loss for at, event in steps.items()}),
            "Held-out loss": ends(held_out),
        }
    )


def _evaluation(report: dict[str, Any]) -> str:
    rows = []
    for key, (label, style) in _MEASURES.items():
        values = [(report.get(side) or {}).get(key) for side in ("base", "tuned")]
        cells = [format(value, style) if value is not None and math.isfinite(value) else "n/a" for value in values]
        if cells != ["n/a", "n/a"]:
            rows.append(f"| {label} | {' | '.join(cells)} |")
    if not rows:
        return ""
    source = f" of {_prose(_name(report['data']))}" if report.get("data") else ""
    heading = f"On {report['rows']:,} rows{source}" if report.get("rows") else "Measure"
    table = "\n".join([f"| {heading} | Base | Tuned |", "|---|---|---|", *rows])
    parts = [_prose(report.get("summary") or ""), table, *map(_prose, report.get("notices") or [])]
    return "\n\n".join(filter(None, parts))


def _prose(text: str) -> str:
    """Without folders, and with nothing that Markdown would obey."""
    text = re.sub(r"(?<![\w/])~?/(?:[^/\s]+/)+", "", " ".join(text.split()))
    return re.sub(r"[\\`*_\[\]<>#|&~]", r"\\\g<0>", text)


def _loading(spec: Spec | None, form: Form, is_adapter: bool, is_text: bool) -> str:
    if form == "gguf":
        program = "llama-completion -m model.gguf -p 'Once'" if is_text else "llama-cli -m model.gguf"
        parts = [_block(f"{program}\n\nollama create my-model -f Modelfile\nollama run my-model", "sh")]
    else:
        library, loader = ("peft", "AutoPeftModel") if is_adapter else ("transformers", "AutoModel")
        trust = ", trust_remote_code=True" if spec and spec.trust_remote_code else ""
        lines = [
            f"import {library}" + "\nimport transformers" * is_adapter,
            '\nsource = "."  # This folder, or its name on the Hub',
            f"model = {library}.{loader}ForCausalLM.from_pretrained(source{trust})",
            f"tokenizer = transformers.AutoTokenizer.from_pretrained(source{trust})",
            f"generation_config = transformers.GenerationConfig.from_pretrained(source{trust})",
        ]
        parts = [_block("\n".join(lines), "python"), "Pass `generation_config` to `generate`: it has the end token."]
    if is_text:
        parts.append("The model continues plain text, and was not trained to chat.")
    elif spec and spec.system_prompt:
        parts += ["It was trained with this system prompt:", _block(spec.system_prompt, "text")]
    return "\n\n".join(parts)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def _name(source: str) -> str:
    """A Hub id as it is, and of a path or an address only its last part."""
    is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not is_local(source)
    return source if is_hub_id else Path(source.partition("?")[0] if "://" in source else source).name


def _list(items: dict[str, Any]) -> str:
    return "\n".join(f"- {label}: {value}" for label, value in items.items() if value)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, padding = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
