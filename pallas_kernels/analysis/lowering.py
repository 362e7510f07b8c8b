"""Lowers a function for a TPU that need not be present."""

from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels import chips


def lower(fn: Callable[..., Any], *args: Any, on: str, export: bool = True) -> None:
    """Raises what Pallas raises. Export emits other operations than ordinary lowering, so it is tried as well."""
    with chips.targeting(on):
        jitted = jax.jit(fn)
        jitted.trace(*args).lower(lowering_platforms=("tpu",))
        if export:
            jax.export.export(jitted, platforms=["tpu"])(*args)
