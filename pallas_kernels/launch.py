"""The project's only `pallas_call`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import ManualAxisType

from pallas_kernels import arguments
from pallas_kernels.backend import Backend


def launch(
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    backend: Backend,
    grid: tuple[Any, ...],
    semantics: tuple[Any, ...],
    in_specs: Sequence[Any],
    out_specs: Sequence[Any],
    cost: pl.CostEstimate,
) -> Any:
    """Runs `kernel` on a TPU or in an interpreter. `outputs` is a pytree of shapes and dtypes."""
    varying = arguments.varying_axes(inputs)
    interpret: Any = backend.implementation == "interpret"
    if interpret and varying:
        interpret = pltpu.InterpretParams()  # The fast interpreter fails `shard_map`'s type check.
    axis_type = ManualAxisType(varying=varying)
    return pl.pallas_call(
        kernel,
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=axis_type), outputs),
        grid=grid,
        in_specs=in_specs,
        out_specs=out_specs,
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=backend.chip.vmem_budget),
        cost_estimate=cost,
        interpret=interpret,
        name=name,
    )(*arguments.vary_together(inputs))
