"""A fused AdamW with stochastic rounding, compiled for CUDA or for the CPU from one source at its first use.

Start at optimizer.py. The arithmetic is in adamw.h, and again as PyTorch operations in portable.py.
"""
