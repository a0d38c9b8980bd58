"""A placeholder stands for a weight that is kept elsewhere, such as in 4 bits or on the host.

transformers and peft still find the weight's shape, dtype and device there. It is one NaN, expanded, so it takes no
memory, and any code that computes with it by mistake gives NaN and not a plausible number.
"""

import torch


def placeholder_for(weight: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.nn.Parameter:
    value = torch.full((), torch.nan, dtype=dtype or weight.dtype, device=device)
    return torch.nn.Parameter(value.expand(weight.shape), requires_grad=False)


def is_placeholder(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())
