"""Flax layers. Their parameter names and shapes are a stored format: see `docs/flax.md`."""

from pallas_kernels.nnx.experts import GroupedDense, MixtureOfExperts, SelectionBias
from pallas_kernels.nnx.multi_head import attention_fn
from pallas_kernels.nnx.routing import Routing

__all__ = ["GroupedDense", "MixtureOfExperts", "Routing", "SelectionBias", "attention_fn"]
