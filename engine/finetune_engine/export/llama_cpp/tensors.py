"""A model's weights under llama.cpp's names and in its layout, converted and written one at a time."""

from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.export.llama_cpp.architecture import Architecture
from finetune_engine.export.llama_cpp.refusal import unsupported
from finetune_engine.export.result import Quantisation
from finetune_engine.util.progress import Progress

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_ROTATED = ("attn_q", "attn_k")


def size(model: Any, quantisation: Quantisation) -> int:
    return sum(_size(tensor, quantisation) for tensor in model.parameters())


def write(
    writer: gguf.GGUFWriter, model: Any, architecture: Architecture, quantisation: Quantisation, progress: Progress
) -> None:
    """This finishes the file, so all other metadata must be in `writer` already."""
    named = _named(model, architecture)
    writer.add_file_type(_FILE_TYPES[quantisation])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in named.items():
        kind = _kind(tensor, quantisation)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), _size(tensor, quantisation), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (name, tensor) in enumerate(named.items()):
        progress("Writing the GGUF file", done / len(named))
        kind = _kind(tensor, quantisation)
        if architecture.is_llama and name.split(".")[-2] in _ROTATED:
            tensor = _interleaved(tensor, architecture.head_size)
        if kind == Kind.F16 and not tensor.half().isfinite().all():
            raise FinetuneError("The weights do not fit f16", f"{name} overflows.", "Use --quantisation q8_0.")
        writer.write_tensor_data(gguf.quantize(tensor.float().contiguous().numpy(), kind))


def _named(model: Any, architecture: Architecture) -> dict[str, torch.Tensor]:
    """A tied head is left out, and llama.cpp then uses the embeddings."""
    names, named = gguf.get_tensor_name_map(architecture.family, architecture.config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        if not (known := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise unsupported(f"llama.cpp has no place for its tensor {name}.")
        named[known] = parameter.detach()
    if architecture.rope_type == "llama3":
        # llama.cpp takes this scaling as a divisor for each frequency.
        unscaled = architecture.rope_base ** -(torch.arange(0, architecture.head_size, 2) / architecture.head_size)
        named["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    return named


def _interleaved(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates a head's row i with row i + half; llama.cpp's Llama rotates neighbouring rows."""
    return torch.unflatten(tensor, 0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _kind(tensor: torch.Tensor, quantisation: Quantisation) -> Kind:
    if tensor.ndim == 1:
        return Kind.F32
    fills_blocks = tensor.shape[-1] % gguf.GGML_QUANT_SIZES[Kind.Q8_0][0] == 0
    return Kind.Q8_0 if quantisation == "q8_0" and fills_blocks else Kind.F16


def _size(tensor: torch.Tensor, quantisation: Quantisation) -> int:
    elements, block_bytes = gguf.GGML_QUANT_SIZES[_kind(tensor, quantisation)]
    return tensor.numel() // elements * block_bytes
