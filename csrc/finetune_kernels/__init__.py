"""A fused AdamW with stochastic rounding: one source, built for CUDA or for the host at its first use."""
