"""Writing a whole model, so that plain transformers loads it."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from finetune_engine.contract.sizes import FILE_BYTES


def save_model(
    model: Any, folder: Path, state: dict[str, torch.Tensor] | None = None, amend: Callable[[Any], None] | None = None
) -> None:
    """`amend` changes the saved copy of the config. The generation config is left blank, for the caller to write."""
    # transformers refuses to save sampling settings that it loads with a mere warning.
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    model.save_pretrained(folder, state_dict=state, max_shard_size=FILE_BYTES)
    model.generation_config = generation
    config = copy.deepcopy(model.config)  # Only now, since saving sets its dtype and architecture.
    if amend:
        amend(config)
    _loadable(config).save_pretrained(folder)


def _loadable(config: Any) -> Any:
    """No Auto class takes the config of Llama 3.2 Vision's text half alone, so such a one goes inside its family's."""
    family = model_type_to_module_name(config.model_type)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or family not in transformers.CONFIG_MAPPING:
        return config
    whole = transformers.CONFIG_MAPPING[family]
    is_text_half = whole.sub_configs.get("text_config") is type(config)
    return whole(text_config=config, dtype=config.dtype) if is_text_half else config
