"""The output and dx, on the streaming kernel of `pallas/chain.py`. It serves sizes that are whole numbers of tiles."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.ops.grouped import quantized, tpu_forward
from pallas_kernels.ops.grouped.groups import Groups
from pallas_kernels.ops.grouped.math import epilogue, tile_product
from pallas_kernels.ops.grouped.plan import Operands, Plan, product_sizes
from pallas_kernels.pallas import chain, chain_memory, tiling
from pallas_kernels.pallas.chain import Chain, Matrix, RowSlice, Stage
from pallas_kernels.pallas.copies import ROW_ALIGNMENT
from pallas_kernels.pallas.tiling import LANES


def grouped_matmul(
    operands: Operands[jax.Array], groups: Groups, plan: Plan, dtype: DTypeLike, transposed: bool
) -> Float[Array, "m n"]:
    """Streams if it can. That does not depend on the rows or the groups, so neither do a row's bits."""
    m, k, n = product_sizes(operands, transposed)
    tk = min(plan.config.dx_n if transposed else plan.config.k, k)
    if k % LANES == 0 and n % LANES == 0 and k % tk == 0:
        kernel = _chain(operands, groups, plan, dtype, transposed, tk)
        if chain.fits(kernel):
            return chain.run(kernel, groups.offsets)["out"][:m]
    return tpu_forward.grouped_matmul(operands, groups, plan, dtype, transposed)


def as_matrix(operands: Operands[jax.Array]) -> Matrix[jax.Array]:
    """All but x, as a stage takes them."""
    return Matrix(operands.weights, operands.scales, operands.bias, operands.block_scales)


def _chain(
    operands: Operands[jax.Array], groups: Groups, plan: Plan, dtype: DTypeLike, transposed: bool, tk: int
) -> Chain:
    config, chip = plan.config, plan.backend.chip
    m, k, n = product_sizes(operands, transposed)
    m = tiling.round_up(m, ROW_ALIGNMENT)
    inputs = {"x": tiling.padded(operands.x, m, k)}
    if operands.x_absmax is not None:
        inputs["x_absmax"] = jnp.broadcast_to(tiling.padded(operands.x_absmax, m, 1), (m, LANES))

    needs_absmax = plan.policy.scaling == "channel" and not transposed
    finds_absmax = needs_absmax and operands.x_absmax is None

    def prepare(row_slice: RowSlice) -> dict[str, jax.Array]:
        return {"x_absmax": quantized.absmax(row_slice.whole("x"), 1)}

    def multiply(row_slice: RowSlice, weights: Sequence[jax.Array]) -> jax.Array:
        x_absmax = row_slice.whole("x_absmax")[:, :1] if needs_absmax else None
        return tile_product(plan, row_slice.k_tile("x"), weights[0], x_absmax, transposed)

    def finish(_: RowSlice, total: jax.Array, matrices: Sequence[Matrix[jax.Array]]) -> dict[str, jax.Array]:
        return {"out": epilogue(total, matrices[0].scales, matrices[0].bias)}

    # Two cores may have to share the columns.
    most_tn = min(config.dx_k if transposed else config.n, max(n // chip.info.num_cores, chip.info.mxu_column_size))
    most_weights = chain_memory.MOST_WEIGHTS * 2 // max(operands.weights.dtype.itemsize, 2)
    tn = chain_memory.column_tile(n, min(most_tn, most_weights // tk), chip)
    stage = Stage(
        (as_matrix(operands),),
        tk,
        tn,
        multiply,
        finish,
        transposed=transposed,
        prepare=prepare if finds_absmax else None,
    )
    return Chain(
        name="grouped_dx" if transposed else "grouped_forward",
        backend=plan.backend,
        stages=(stage,),
        inputs=inputs,
        outputs={"out": jax.ShapeDtypeStruct((m, n), dtype)},
        kept={"x_absmax": jax.ShapeDtypeStruct((m, LANES), jnp.float32)} if finds_absmax else {},
        most_rows=config.m,
        heights=chain_memory.slice_heights(config.compute_m, plan.policy),
        fill=groups.fill_value(),
    )
