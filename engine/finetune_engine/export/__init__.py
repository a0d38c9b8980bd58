"""Exports a run's model: as merged weights, as a GGUF file, or to the Hugging Face Hub."""

from typing import Literal

from safetensors import SafetensorError

from finetune_engine.contract.errors import FinetuneError, InputError, summarise
from finetune_engine.contract.reports import ExportReport
from finetune_engine.contract.run_folder import ResultNote, RunFolder
from finetune_engine.export.result import Quantisation
from finetune_engine.model.files import check_base
from finetune_engine.util.progress import Progress


def export_run(
    folder: RunFolder,
    format: Literal["merged", "gguf", "hub"],
    out: str,
    progress: Progress,
    *,
    quantisation: Quantisation = "f16",
    public: bool = False,
) -> ExportReport:
    """Export to `out`, a path or the Hub's owner/name, and return the report. It appears whole or not at all."""
    _check_options(format, quantisation, public)
    note = ResultNote.read(folder.require_model())
    spec = folder.read_spec()
    if spec.method != "full":
        check_base(note, spec)
    # Each format is imported only when it is asked for, since torch is slow to import and gguf is optional.
    try:
        if format == "merged":
            from finetune_engine.export.merged import export_merged

            result = export_merged(folder, out, progress)
        elif format == "gguf":
            _require_gguf_package()
            from finetune_engine.export.llama_cpp import export_gguf

            result = export_gguf(folder, out, quantisation, progress)
        else:
            from finetune_engine.export.hub import export_to_hub

            result = export_to_hub(folder, out, public, progress)
    except (OSError, SafetensorError) as error:
        next_step = "Check the disk and the run's model folder, then export again."
        raise FinetuneError("A file could not be read or written", summarise(error), next_step) from None
    return ExportReport(
        format=format,
        out=result.out,
        files=result.files,
        bytes=result.bytes,
        notices=[*note.notices(folder), *result.notices],
        next_step=result.next_step,
    )


def _check_options(format: str, quantisation: str, public: bool) -> None:
    if format not in ("merged", "gguf", "hub"):
        raise InputError("Unknown format", f"There is no format '{format}'.", "Choose merged, gguf or hub.")
    if quantisation not in ("f16", "q8_0"):
        next_step = "Choose f16 or q8_0. llama.cpp's llama-quantize makes the others from an f16 file."
        raise InputError("Unknown quantisation", f"'{quantisation}' cannot be written here.", next_step)
    if quantisation != "f16" and format != "gguf":
        raise InputError("Only gguf is quantised", f"The format is {format}.", "Leave out --quantisation.")
    if public and format != "hub":
        raise InputError("Only an upload can be public", f"The format is {format}.", "Leave out --public.")


def _require_gguf_package() -> None:
    try:
        import gguf  # noqa: F401
    except ImportError:
        cause = "The gguf package, which writes the file, is an extra."
        raise InputError("GGUF export is not installed", cause, "Run `pip install 'finetune-tui[gguf]'`.") from None
