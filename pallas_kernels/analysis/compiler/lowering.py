"""Lowers a function for a chip that need not be present."""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from pallas_kernels.core import chips


def lower(fn: Callable[..., PyTree], *args: PyTree, on: str, export: bool = True) -> None:
    """Lowers `fn(*args)`, and raises what Pallas raises.

    Args:
      fn: a function that can be jitted.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s.
      on: a TPU's name, or "h100".
      export: whether to export it as well, which emits other operations than ordinary lowering.
    """
    platform = "cuda" if on == "h100" else "tpu"
    with chips.targeting_if_tpu(on):
        jitted = jax.jit(fn)
        jitted.trace(*args).lower(lowering_platforms=(platform,))
        if export:
            unstable = jax.export.DisabledSafetyCheck.custom_call("ragged_all_to_all")  # Nothing is stored.
            jax.export.export(jitted, platforms=[platform], disabled_checks=[unstable])(*args)
