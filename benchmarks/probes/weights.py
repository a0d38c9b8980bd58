"""Random weights that are drawn on the device, and are the same for every trainer and every transformers version."""

import contextlib
import copy
import gc
import zlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import transformers


@contextlib.contextmanager
def random_weights(device: str, on_load: Callable[[torch.nn.Module], None] | None = None) -> Iterator[None]:
    """Make `from_pretrained` take seeded bf16 weights that are drawn on the device, in place of reading files.

    transformers still converts and quantizes them. `on_load` gets the model once the drawn copy has been freed.
    """
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def load(cls: type[transformers.PreTrainedModel], path: str, **options: object) -> object:
        config = options.get("config") or transformers.AutoConfig.from_pretrained(path)
        # Unsloth passes this override, which transformers applies only to a config that it has read itself.
        if positions := options.pop("max_position_embeddings", None):
            config.max_position_embeddings = positions
        # With `use_kernels` unset, transformers would ask the Hub for them on a GPU.
        options |= {"config": config, "use_kernels": False}
        loaded = from_pretrained(cls, None, state_dict=_draw(config, device), **options)
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model = loaded[0] if options.get("output_loading_info") else loaded
        model.name_or_path = model.config.name_or_path = str(path)
        if on_load:
            on_load(model)
        return loaded

    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(load)):
        yield


def _draw(config: transformers.PreTrainedConfig, device: str) -> dict[str, torch.Tensor]:
    return {name: draw_weight(config, name, shape, device) for name, shape in weight_shapes(config).items()}


def weight_shapes(config: transformers.PreTrainedConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def draw_weight(config: transformers.PreTrainedConfig, name: str, shape: torch.Size, device: str) -> torch.Tensor:
    """Return a new weight. A matrix is seeded by its name, so the order of the modules does not matter."""
    weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if weight.ndim == 1:
        return weight.fill_(0 if name.endswith("bias") else 1)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return weight.normal_(std=config.initializer_range, generator=generator)
