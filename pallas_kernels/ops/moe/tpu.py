"""An expert's passes as chains of two stages, on the streaming kernel of `pallas/chain.py`.

    forward     rows · [gate, up]  →  activation  →  hidden · down
    backward    d_out · downᵀ  →  the activation's gradient  →  d_gate · gateᵀ + d_up · upᵀ

The activation runs on the float32 sums. In the forward pass the hidden features never leave VMEM.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import DTypeLike

from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.numerics import mxu
from pallas_kernels.ops.grouped import quantized
from pallas_kernels.ops.grouped.math import epilogue, tile_product
from pallas_kernels.ops.grouped.tpu_streamed import as_matrix
from pallas_kernels.ops.moe import products
from pallas_kernels.ops.moe.plan import GatedActivation, Matrices, Plan
from pallas_kernels.pallas import chain_memory
from pallas_kernels.pallas.chain import Chain, Matrix, RowSlice, Stage
from pallas_kernels.pallas.row_gather import RowGather
from pallas_kernels.pallas.tiling import LANES, SUBLANES

_MOST_WEIGHTS = chain_memory.MOST_WEIGHTS // 2  # In the tiles of one stage.
# The primitives that act on each element by itself, and that Mosaic lowers from every JAX that we support.
_ELEMENTWISE = frozenset(
    """
    abs add add_any and broadcast_in_dim convert_element_type custom_jvp_call div eq erf exp exp2 ge gt integer_pow jit
    le log log1p logistic lt max min mul ne neg not or rsqrt select_n sign sqrt square stop_gradient sub tanh
    """.split()
)


def runs_in_a_kernel(activation: GatedActivation, hidden_features: int) -> bool:
    """Whether it and its gradient are made of what a kernel can do, and use no array of their own."""

    def with_gradient(gate: jax.Array, up: jax.Array) -> object:
        value, pull_back = jax.vjp(activation, gate, up)
        return value, pull_back(value)

    def is_elementwise(jaxpr: core.Jaxpr) -> bool:
        names = {eqn.primitive.name for eqn in jaxpr.eqns}
        is_wide = all(x.aval.dtype in (jnp.float32, jnp.bool_) for eqn in jaxpr.eqns for x in eqn.outvars)  # type: ignore[attr-defined]
        return is_wide and names <= _ELEMENTWISE and all(map(is_elementwise, core.subjaxprs(jaxpr)))

    tile = jax.ShapeDtypeStruct((SUBLANES, hidden_features), jnp.float32)
    traced = jax.make_jaxpr(with_gradient)(tile, tile)
    return not traced.consts and is_elementwise(traced.jaxpr)


def has_whole_tiles(features: int, hidden_features: int) -> bool:
    """Whether both sizes can be cut into the tiles of a contraction."""
    return all(chain_memory.contraction_tile(size, _MOST_WEIGHTS // 512) for size in (features, hidden_features))


def _tiles(plan: Plan, matrices: int, k: int, n: int, most_tk: int, most_tn: int) -> tuple[int, int]:
    """The tile of the contraction leaves room for columns that fill the matrix unit."""
    chip = plan.backend.chip
    room = _MOST_WEIGHTS // matrices
    tk = chain_memory.contraction_tile(k, min(most_tk, room // 256)) or LANES
    return tk, chain_memory.column_tile(n, min(most_tn, room // tk), chip)


def _chain(plan: Plan, name: str, stages: Sequence[Stage], **arrays: Mapping[str, ShapeAndDtype]) -> Chain:
    config = plan.products.gate.config
    heights = chain_memory.slice_heights(config.compute_m, plan.policy)
    return Chain(name, plan.backend, tuple(stages), most_rows=config.m, heights=heights, **arrays)  # type: ignore[arg-type]


def forward(plan: Plan, rows: jax.Array, matrices: Matrices, with_down: bool) -> Chain:
    """Its outputs are "out", or without down "hidden"; and in training, "gate" and "up"."""
    inward, outward = plan.products.gate, plan.products.down
    _, features, hidden_features = matrices.gate.weights.shape

    def preparation(name: str) -> Callable[[RowSlice], dict[str, jax.Array]] | None:
        """An 8-bit policy scales each row by its largest magnitude."""
        return (
            (lambda row_slice: {"absmax": quantized.absmax(row_slice.whole(name), 1)}) if plan.policy.scaling else None
        )

    def multiply(name: str, row_slice: RowSlice, weights: Sequence[jax.Array]) -> jax.Array:
        """Tiles side by side make one product, whose rows are then loaded, and perhaps quantised, only once."""
        absmax = row_slice.whole("absmax")[:, :1] if plan.policy.scaling else None
        return tile_product(inward, row_slice.k_tile(name), jnp.concatenate(weights, axis=1), absmax, transposed=False)

    def activate(_: RowSlice, sums: jax.Array, tiles: Sequence[Matrix[jax.Array]]) -> dict[str, jax.Array]:
        gate, up = (epilogue(x, tile.scales, tile.bias) for x, tile in zip(jnp.split(sums, 2, 1), tiles, strict=True))
        return {"hidden": products.hidden(plan, gate, up)} | ({"gate": gate, "up": up} if plan.is_trained else {})

    def finish(_: RowSlice, sums: jax.Array, tiles: Sequence[Matrix[jax.Array]]) -> dict[str, jax.Array]:
        return {"out": epilogue(sums, tiles[0].scales, tiles[0].bias)}

    gate_and_up = Stage(
        (as_matrix(matrices.gate), as_matrix(matrices.up)),
        *_tiles(plan, 2, features, hidden_features, inward.config.k, inward.config.n),
        functools.partial(multiply, "rows"),
        activate,
        sums=2,
        prepare=preparation("rows"),
    )
    down = Stage(
        (as_matrix(matrices.down),),
        *_tiles(plan, 1, hidden_features, features, outward.config.k, outward.config.n),
        functools.partial(multiply, "hidden"),
        finish,
        prepare=preparation("hidden"),
    )
    inner = jax.ShapeDtypeStruct((len(rows), hidden_features), plan.inner_dtype)
    saved = {"gate": inner, "up": inner} if plan.is_trained else {}
    kept = {"absmax": jax.ShapeDtypeStruct((len(rows), LANES), jnp.float32)} if plan.policy.scaling else {}
    inputs = {"rows": rows}
    if not with_down:
        return _chain(plan, "moe_gate_up", [gate_and_up], inputs=inputs, outputs=saved | {"hidden": inner}, kept=kept)
    outputs = saved | {"out": jax.ShapeDtypeStruct(rows.shape, plan.outer_dtype)}
    kept["hidden"] = inner
    return _chain(plan, "moe_forward", [gate_and_up, down], inputs=inputs, outputs=outputs, kept=kept)


def gathering(kernel: Chain, tokens: jax.Array, token_of_row: jax.Array) -> Chain:
    """A forward kernel that takes its rows from the tokens, which saves writing them to HBM and reading them back."""
    gather = RowGather.of(tokens, token_of_row, overhang=kernel.heights[-1])
    return dataclasses.replace(kernel, inputs={}, kept={**kernel.kept, **kernel.inputs}, gathered=gather)


def backward(plan: Plan, inputs: Mapping[str, jax.Array], matrices: Matrices, d_rows_dtype: DTypeLike) -> Chain:
    """From "d_out", "gate" and "up" to `products.hidden_gradients`, and to "d_rows"."""
    inward, outward = plan.products.gate.config, plan.products.down.config
    _, features, hidden_features = matrices.gate.weights.shape

    def multiply(names: Sequence[str], row_slice: RowSlice, weights: Sequence[jax.Array]) -> jax.Array:
        terms = (
            mxu.dot(row_slice.k_tile(x), tile, plan.policy, mxu.NT) for x, tile in zip(names, weights, strict=True)
        )
        return functools.reduce(jnp.add, terms)

    through_down = Stage(
        (Matrix(matrices.down.weights),),
        *_tiles(plan, 1, features, hidden_features, outward.dx_n, outward.dx_k),
        functools.partial(multiply, ["d_out"]),
        lambda row_slice, sums, _: products.hidden_gradients(
            plan, row_slice.n_tile("gate"), row_slice.n_tile("up"), sums
        ),
        transposed=True,
    )
    through_gate_and_up = Stage(
        (Matrix(matrices.gate.weights), Matrix(matrices.up.weights)),
        *_tiles(plan, 2, hidden_features, features, inward.dx_n, inward.dx_k),
        functools.partial(multiply, ["d_gate", "d_up"]),
        lambda row_slice, sums, _: {"d_rows": sums},
        transposed=True,
    )
    inner = jax.ShapeDtypeStruct(inputs["gate"].shape, plan.inner_dtype)
    outputs = dict.fromkeys(("hidden", "d_gate", "d_up"), inner)
    outputs["d_rows"] = jax.ShapeDtypeStruct(inputs["d_out"].shape, d_rows_dtype)
    kernel = _chain(plan, "moe_backward", [through_down, through_gate_and_up], inputs=inputs, outputs=outputs, kept={})
    if kernel.heights[0] < 512:
        return kernel
    unit = kernel.heights[-1]  # With its four outputs, three such tall slices would be too much code.
    return dataclasses.replace(kernel, heights=(3 * unit, unit))
