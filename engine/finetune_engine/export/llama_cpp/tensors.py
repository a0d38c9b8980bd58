"""Writes a model's weights under llama.cpp's names and in its layout, converting one tensor at a time."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from transformers import PreTrainedModel

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.export.llama_cpp.architecture import Architecture, unsupported
from finetune_engine.export.result import Quantisation
from finetune_engine.util.progress import Progress

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_ROTARY_PROJECTIONS = ("attn_q", "attn_k")


def size(model: PreTrainedModel, quantisation: Quantisation) -> int:
    """Return the bytes that the weights will take in the file."""
    return sum(_stored_bytes(tensor, quantisation) for tensor in model.parameters())


def write(
    writer: gguf.GGUFWriter,
    model: PreTrainedModel,
    architecture: Architecture,
    quantisation: Quantisation,
    progress: Progress,
) -> None:
    """Write the header and the weights. This finishes the file, so all other metadata must be in `writer` already."""
    tensors = _tensors_by_gguf_name(model, architecture)
    writer.add_file_type(_FILE_TYPES[quantisation])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        stored_type = _stored_type(tensor, quantisation)
        writer.add_tensor_info(
            name, tensor.shape, np.dtype(np.float32), _stored_bytes(tensor, quantisation), stored_type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (name, tensor) in enumerate(tensors.items()):
        progress("Writing the GGUF file", done / len(tensors))
        stored_type = _stored_type(tensor, quantisation)
        if architecture.is_llama and name.split(".")[-2] in _ROTARY_PROJECTIONS:
            tensor = _interleave_rotary_rows(tensor, architecture.head_dim)
        if stored_type == GGMLQuantizationType.F16 and not tensor.half().isfinite().all():
            raise FinetuneError("The weights do not fit f16", f"{name} overflows.", "Use --quantisation q8_0.")
        writer.write_tensor_data(gguf.quantize(tensor.float().contiguous().numpy(), stored_type))


def _tensors_by_gguf_name(model: PreTrainedModel, architecture: Architecture) -> dict[str, torch.Tensor]:
    """Return the tensors to write. A tied output head is left out, and llama.cpp then uses the embeddings."""
    name_map = gguf.get_tensor_name_map(architecture.family, architecture.config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        if not (gguf_name := name_map.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise unsupported(f"llama.cpp has no place for its tensor {name}.")
        tensors[gguf_name] = parameter.detach()
    if architecture.rope_type == "llama3":
        # llama.cpp takes this scaling as a divisor for each frequency.
        unscaled = architecture.rope_base ** -(torch.arange(0, architecture.head_dim, 2) / architecture.head_dim)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    return tensors


def _interleave_rotary_rows(tensor: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Reorder the rows of a query or key projection, [heads * head_dim, ...], for llama.cpp's rotary embedding.

    transformers pairs a head's row i with row i + head_dim / 2, and llama.cpp's Llama pairs neighbouring rows.
    """
    return torch.unflatten(tensor, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _stored_type(tensor: torch.Tensor, quantisation: Quantisation) -> GGMLQuantizationType:
    """Return how a tensor is stored. Norms and biases stay in f32, and q8_0 needs rows of whole blocks."""
    if tensor.ndim == 1:
        return GGMLQuantizationType.F32
    block_elements, _ = gguf.GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]
    fills_blocks = tensor.shape[-1] % block_elements == 0
    return GGMLQuantizationType.Q8_0 if quantisation == "q8_0" and fills_blocks else GGMLQuantizationType.F16


def _stored_bytes(tensor: torch.Tensor, quantisation: Quantisation) -> int:
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[_stored_type(tensor, quantisation)]
    return tensor.numel() // block_elements * block_bytes
