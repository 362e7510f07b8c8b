"""The project's only `pallas_call`."""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import ManualAxisType
from jaxtyping import PyTree

from pallas_kernels.core import vma
from pallas_kernels.core.backend import Backend
from pallas_kernels.core.types import Index, ShapeAndDtype
from pallas_kernels.pallas import tiling


def launch(
    kernel: Callable[..., None],
    inputs: Sequence[PyTree],
    outputs: Sequence[PyTree],
    *,
    name: str,
    backend: Backend,
    grid: tuple[Index, ...],
    semantics: tuple[str, ...],
    in_specs: Sequence[PyTree],
    out_specs: Sequence[PyTree],
    cost: pl.CostEstimate,
    tables: PyTree = None,
    scratch: Sequence[PyTree] = (),
    aliases: Mapping[int, int] | None = None,
) -> PyTree:
    """Runs `kernel(tables, *inputs, *outputs, *scratch)` on refs, on a TPU or in an interpreter.

    Args:
      inputs: pytrees of arrays. `in_specs` has the same structure.
      outputs: pytrees of shapes and dtypes. `out_specs` and the result have the same structure.
      semantics: for each grid axis, whether two cores may share it ("parallel") or its order matters ("arbitrary").
      cost: a hint for XLA's scheduler. `pk.estimate` never reads it.
      tables: small int32 arrays for SMEM. If given, they are the kernel's first argument and each index map's last.
      aliases: which input, counted over the leaves of `tables` and `inputs`, each output overwrites.
    """

    def out_shape(x: ShapeAndDtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=ManualAxisType())

    prefetched = () if tables is None else (tables,)

    def call(computed_sizes: Sequence[jax.Array | None], *operands: PyTree) -> PyTree:
        sizes = tuple(
            static if computed is None else computed for static, computed in zip(grid, computed_sizes, strict=True)
        )
        return pl.pallas_call(
            kernel,
            jax.tree.map(out_shape, outputs),
            grid_spec=pltpu.PrefetchScalarGridSpec(len(prefetched), sizes, in_specs, out_specs, scratch),
            input_output_aliases=aliases or {},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics,  # type: ignore[arg-type]
                vmem_limit_bytes=backend.chip.vmem_budget,
            ),
            cost_estimate=cost,
            interpret=backend.implementation == "interpret",
            name=name,
        )(*operands)

    # Mosaic cannot lower a mapped block that stays in HBM, so under `vmap` the examples then take turns.
    stays_in_hbm = any(spec.memory_space == pl.ANY for spec in jax.tree.leaves((in_specs, out_specs)))
    run = jax.custom_batching.sequential_vmap(call) if stays_in_hbm else call
    operands = [size if isinstance(size, jax.Array) else None for size in grid], *prefetched, *inputs
    return vma.vary_over(run(*vma.as_invariant(operands)), vma.varying_axes(operands))


def in_space(space: object, arrays: PyTree) -> PyTree:
    """The specs of arrays that a kernel gets whole. `pl.ANY` leaves them in HBM."""
    return jax.tree.map(lambda _: pl.BlockSpec(memory_space=space), arrays)


def for_aliasing(x: jax.Array, block_shape: Sequence[int], backend: Backend) -> jax.Array:
    """`x`, as an input that an output with these blocks will overwrite. Slice that output back to the shape of `x`.

    Neither of JAX's interpreters takes a partial block of an aliased output, so for them it is padded.
    """
    nothing = jax.ShapeDtypeStruct((1, 1), x.dtype, manual_axis_type=ManualAxisType())
    probe = jax.make_jaxpr(pl.pallas_call(lambda _: None, nothing))()
    is_forced = any(eqn.params.get("interpret") for eqn in probe.eqns)  # As `pltpu.force_tpu_interpret_mode` does.
    if backend.implementation != "interpret" and not is_forced:
        return x
    return tiling.padded(x, *map(tiling.round_up, x.shape, block_shape))
