"""Flax layers. Their parameter names and shapes are a stored format: see `docs/flax.md`."""

from pallas_kernels.nnx.experts import GroupedDense, MixtureOfExperts
from pallas_kernels.nnx.multi_head import attention_fn

__all__ = ["GroupedDense", "MixtureOfExperts", "attention_fn"]
