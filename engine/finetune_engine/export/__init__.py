"""Exports a run's model: as merged weights, as a GGUF or an ONNX file, or to the Hugging Face Hub."""

from typing import get_args

from safetensors import SafetensorError

from finetune_engine.contract.errors import FinetuneError, InputError, summarise
from finetune_engine.contract.export import DEFAULT_CHECK_SECONDS, ExportFormat, ExportReport, Quantisation
from finetune_engine.contract.run_folder import ModelMetadata, RunFolder
from finetune_engine.contract.trust import model_code, require_trust
from finetune_engine.export.encoder import export_encoder
from finetune_engine.export.gguf_export import export_gguf
from finetune_engine.export.hub import export_to_hub
from finetune_engine.export.merged import export_merged
from finetune_engine.model.weights.files import check_base
from finetune_engine.util.progress import Progress


def export_run(
    folder: RunFolder,
    format: ExportFormat,
    out: str,
    progress: Progress,
    *,
    quantisation: Quantisation = "f16",
    public: bool = False,
    system_prompt: str | None = None,
    check_seconds: float = DEFAULT_CHECK_SECONDS,
) -> ExportReport:
    """Export to `out`, a path or the Hub's owner/name, and return the report. It appears whole or not at all."""
    _check_options(format, quantisation, public, system_prompt)
    note = ModelMetadata.read(folder.require_model())
    spec = folder.read_spec()
    require_trust(model_code(folder, spec))
    if format == "onnx" and not spec.is_encoder:
        raise InputError("Only an encoder is exported to ONNX", "This is a language model.", "Choose merged or gguf.")
    if spec.method != "full" and not spec.is_encoder:
        folder.require_inputs(spec, "model")
        check_base(note, spec)
    try:
        match format:
            case _ if spec.is_encoder:
                return export_encoder(folder, format, out, public, check_seconds, progress)
            case "merged":
                report = export_merged(folder, out, check_seconds, progress)
            case "gguf":
                report = export_gguf(folder, out, quantisation, system_prompt, check_seconds, progress)
            case _:
                report = export_to_hub(folder, out, public, check_seconds, progress)
    except (OSError, SafetensorError) as error:
        next_step = "Check the disk and the run's model folder, then export again."
        raise FinetuneError("A file could not be read or written", summarise(error), next_step) from None
    report.notices = [*note.notices(folder), *report.notices]
    if spec.method == "qlora" and "adapter_config.json" not in report.files:
        report.notices.append(
            f"The adapter was trained on a {spec.quant.bits}-bit base, and is merged into the unquantised one."
        )
    return report


def _check_options(format: str, quantisation: str, public: bool, system_prompt: str | None) -> None:
    if format not in get_args(ExportFormat):
        raise InputError("Unknown format", f"There is no format '{format}'.", "Choose merged, gguf, onnx or hub.")
    if quantisation not in get_args(Quantisation):
        next_step = f"Choose one of {', '.join(get_args(Quantisation))}."
        raise InputError("Unknown quantisation", f"There is no quantisation '{quantisation}'.", next_step)
    if quantisation != "f16" and format != "gguf":
        raise InputError("Only gguf is quantised", f"The format is {format}.", "Leave out --quantisation.")
    if system_prompt is not None and format != "gguf":
        raise InputError("Only gguf holds a system prompt", f"The format is {format}.", "Leave out --system-prompt.")
    if public and format != "hub":
        raise InputError("Only an upload can be public", f"The format is {format}.", "Leave out --public.")
