"""The program that compute-sanitizer watches: AdamW in every layout, on tensors with tails and odd addresses."""

import sys
from pathlib import Path

import torch

from finetune_kernels.backends import choose_backend
from finetune_kernels.optimizer import FusedAdamW
from finetune_kernels.table import CHUNK_SIZE, LAYOUTS

device = torch.empty(0, device=sys.argv[1]).device
backend, notice = choose_backend(device, Path(sys.argv[2]))
assert notice is None, notice
for layout in LAYOUTS:
    sizes_and_offsets = [(1, 0), (7, 0), (4097, 1), (CHUNK_SIZE, 0), (3 * CHUNK_SIZE + 9, 2)]
    weights = [torch.randn(n + offset, device=device, dtype=layout.weight)[offset:] for n, offset in sizes_and_offsets]
    for weight in weights:
        weight.grad_dtype = layout.gradient
        weight.grad = torch.randn_like(weight, dtype=layout.gradient)
    FusedAdamW(weights, max_grad_norm=1, moment_dtype=layout.moment, backend=backend).step()
    assert all(weight.isfinite().all() for weight in weights)
