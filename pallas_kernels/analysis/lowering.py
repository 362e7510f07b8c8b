"""Lowers a function for a TPU that need not be present."""

from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels import chips


def lower(fn: Callable[..., Any], *args: Any, on: str) -> None:
    """Raises what Pallas raises. Export and ordinary lowering emit different operations, so both are tried."""
    with chips.targeting(on):
        jitted = jax.jit(fn)
        jitted.trace(*args).lower(lowering_platforms=("tpu",))
        jax.export.export(jitted, platforms=["tpu"])(*args)
