"""Exports a run's model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import contextlib
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import gguf

from finetune_engine.contract.run_folder import ResultNote, RunFolder
from finetune_engine.data.render import Renderer
from finetune_engine.export import destination, weights
from finetune_engine.export.drift import drift_notices
from finetune_engine.export.llama_cpp import tensors
from finetune_engine.export.llama_cpp.architecture import Architecture
from finetune_engine.export.llama_cpp.modelfile import modelfile
from finetune_engine.export.llama_cpp.prompting import Prompting
from finetune_engine.export.llama_cpp.vocabulary import Vocabulary
from finetune_engine.export.result import ExportResult, Quantisation, files_in
from finetune_engine.model.card import write_card
from finetune_engine.model.load import load_model
from finetune_engine.model.placement import MEMORY_MAPPED
from finetune_engine.util.disk import atomic_dir
from finetune_engine.util.progress import Progress


def export_gguf(folder: RunFolder, out: str, quantisation: Quantisation, progress: Progress) -> ExportResult:
    """Write model.gguf and a Modelfile into a new folder, or beside each other if `out` names a .gguf file."""
    spec = folder.read_spec()
    target = destination.resolve(folder, out)
    is_file = target.suffix.lower() == ".gguf"
    file = target if is_file else target / "model.gguf"
    modelfile_path = file.with_name("Modelfile")

    def require_unused() -> None:
        if is_file:
            destination.require_absent(file)
            destination.require_absent(modelfile_path)
        else:
            destination.require_unused_folder(target)

    require_unused()
    architecture = Architecture.of(weights.result_config(folder, spec))
    renderer = Renderer.load(folder.model_dir, spec)
    vocabulary = Vocabulary.of(renderer.tokenizer, architecture.config.vocab_size)
    is_text = ResultNote.read(folder.model_dir).continues_text
    prompting = Prompting.of(renderer, is_text, vocabulary.is_sentencepiece)
    modelfile_text, notices = modelfile(file.name, renderer, prompting, spec.system_prompt)

    model = load_model(spec, MEMORY_MAPPED, progress, folder.model_dir)
    destination.require_room(target, tensors.size(model.model, quantisation))
    if spec.method != "full":
        model = weights.merge_adapter(model, progress)

    with _atomic_files(file, modelfile_path) if is_file else atomic_dir(target) as staged:
        with contextlib.closing(gguf.GGUFWriter(staged / file.name, architecture.name)) as writer:
            writer.add_name(f"{Path(spec.model).name} (fine-tuned)")
            for part in (architecture, vocabulary, prompting):
                part.write_metadata(writer)
            tensors.write(writer, model.model, architecture, quantisation, progress)
        (staged / modelfile_path.name).write_text(modelfile_text, encoding="utf-8", newline="")
        if not is_file:
            write_card(folder, staged, "gguf")
        require_unused()  # The final rename would replace anything that has appeared there since the first check.

    notices += architecture.notices() + vocabulary.notices + prompting.notices
    if spec.system_prompt and not is_text:
        notices.append("The Modelfile has the run's system prompt. In llama.cpp, give it with --system-prompt.")
    program = "llama-completion" if is_text else "llama-cli"
    next_step = (
        f"Run `{program} -m {shlex.quote(str(file))}`, "
        f"or `ollama create my-model -f {shlex.quote(str(modelfile_path))}` and then `ollama run my-model`."
    )
    files = {path.name: path for path in (file, modelfile_path)} if is_file else files_in(target)
    return ExportResult.of(str(target), files, notices + drift_notices(model, folder, spec, progress), next_step)


@contextlib.contextmanager
def _atomic_files(file: Path, modelfile_path: Path) -> Iterator[Path]:
    """Yield a staging folder, and then move the two files out of it into place. The GGUF file is moved last."""
    temporary = file.with_name(f".{file.name}.whole")
    try:
        with atomic_dir(temporary) as staged:
            yield staged
        for path in (modelfile_path, file):
            (temporary / path.name).rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
