"""A spec's tokenizer and examples, without the model's weights."""

from finetune_engine.contract.spec import Spec
from finetune_engine.data.prepare import RunData, prepare_run
from finetune_engine.data.render import Renderer
from finetune_engine.model.facts import context_length, load_config
from finetune_engine.model.files import fetch_tokenizer
from finetune_engine.util.progress import Progress


def load_renderer(spec: Spec, progress: Progress) -> tuple[Renderer, int | None]:
    """With the most tokens that the model takes."""
    files = fetch_tokenizer(spec, progress)
    limit = context_length(load_config(spec, files))
    return Renderer.load(files.path, spec), limit


def load_data(spec: Spec, progress: Progress) -> tuple[Renderer, RunData]:
    renderer, limit = load_renderer(spec, progress)
    return renderer, prepare_run(spec, renderer, limit, progress)
