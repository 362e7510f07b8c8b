"""The table of what differs between implementations, and how a call is laid out for those that work in tiles."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.core import gathered
from pallas_kernels.core.backend import Backend, Implementation
from pallas_kernels.core.types import ShapeAndDtype
from pallas_kernels.ops.attention import config, gpu_cudnn, masks, tpu_backward, tpu_blocks, tpu_forward, vjp, xla
from pallas_kernels.ops.attention.plan import Arrays, Call, Operands, Options, Plan, Results
from pallas_kernels.pallas import tiling
from pallas_kernels.pallas.tiling import LANES

# From the query, key and value, whether there is a bias or a mask, the window, and the back end.
DefaultConfig = Callable[
    [ShapeAndDtype, ShapeAndDtype, ShapeAndDtype, bool, masks.Window, Backend], config.AttentionConfig
]


@dataclasses.dataclass(frozen=True)
class Tiled:
    """An implementation that runs `math.py` over tiles of the scores.

    Attributes:
      default_config: the tiles that `config=None` stands for.
      loadable: converts the operands to dtypes that it can read.
      merges_heads: its choice of `Plan.merged_heads`.
      most_examples: how many with masks of their own it takes at once, given the tiles and the number of queries.
      passes: its forward and backward passes.
    """

    default_config: DefaultConfig
    loadable: Callable[[Operands], Operands]
    merges_heads: Callable[[Operands], bool]
    most_examples: Callable[[config.AttentionConfig, int], int]
    passes: vjp.Passes

    def attend(self, call: Call, backend: Backend) -> Results:
        return _attend_in_tiles(self, call.options, backend, call.arrays)

    def attend_within(
        self,
        options: Options,
        backend: Backend,
        operands: Operands,
        has_padded_queries: bool,
        run: Callable[[Plan, Operands], Results] | None = None,
    ) -> Results:
        """For operands whose intervals are worked out, and whose other arrays are still as `Arrays` has them.

        If there is a `run`, it takes the place of the differentiable passes.
        """
        batch, queries, heads, _ = operands.query.shape
        _, _, kv_heads, _ = operands.key.shape
        if operands.sinks is not None:  # One for each query, since a folded head's queries come from several heads.
            sinks = operands.sinks.astype(jnp.float32)[:, None]
            operands = operands._replace(sinks=jnp.broadcast_to(sinks, (heads, queries)))

        if operands.mask is not None:
            operands = operands._replace(intervals=masks.within_mask(operands.intervals, operands.mask))

        # Padded queries are zeroed only at the end of a head's queries, and folding would put some in the middle.
        is_folded = _should_fold_heads(operands) and not has_padded_queries and not options.is_invariant
        if is_folded:
            operands = _fold_heads(operands, group_size=heads // kv_heads)
        if options.is_invariant:
            operands = _in_whole_tiles(operands, queries_too=backend.implementation == "xla")
        operands = self.loadable(operands)
        plan = _plan(self, options, backend, operands)

        def attend(operands: Operands) -> Results:
            query, key, value = map(plan.to_layout, (operands.query, operands.key, operands.value))
            in_layout = operands._replace(query=query, key=key, value=value)
            return run(plan, in_layout) if run else vjp.attend(self.passes, plan, in_layout, options.checkpoint_name)

        results = _in_batches(attend, operands, self.most_examples(plan.config, operands.query.shape[1]))

        out = plan.from_layout(results.out, plan.heads)
        if is_folded:
            out = _regrouped(out, heads, queries)
        m, log_l = (x.reshape(batch, heads, -1).swapaxes(1, 2) for x in (results.m, results.log_l))
        return jax.tree.map(lambda x: x[:, :queries], Results(out.astype(options.policy.output_dtype), m, log_l))


@dataclasses.dataclass(frozen=True)
class External:
    """An implementation that hands the whole call to another library.

    Attributes:
      default_config: as `Tiled`'s. It can be asked for, but the library picks its own tiles.
      attend: runs a call.
    """

    default_config: DefaultConfig
    attend: Callable[[Call, Backend], Results]


_TPU_KERNELS = Tiled(
    default_config=config.default_for_tpu,
    loadable=tpu_blocks.loadable,
    merges_heads=tpu_blocks.can_merge_heads,
    most_examples=tpu_blocks.most_examples,
    passes=vjp.Passes(tpu_forward.forward, tpu_backward.backward),
)
IMPLEMENTATIONS: dict[Implementation, Tiled | External] = {
    "tpu": _TPU_KERNELS,
    "interpret": _TPU_KERNELS,
    "xla": Tiled(
        default_config=config.default_for_xla,
        loadable=lambda operands: operands,
        merges_heads=lambda operands: False,
        most_examples=lambda config, queries: masks.FAR,
        passes=vjp.Passes(xla.forward, xla.backward),
    ),
    "gpu": External(default_config=config.default_for_xla, attend=gpu_cudnn.attend),
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend_in_tiles(tiled: Tiled, options: Options, backend: Backend, arrays: Arrays) -> Results:
    query, key, value, bias, sinks, mask, positions = arrays
    query_index = jnp.arange(query.shape[1], dtype=jnp.int32)
    intervals = masks.key_intervals(query_index, key.shape[1], options.window, positions)
    operands = Operands(query, key, value, bias, sinks, mask, intervals)
    return tiled.attend_within(options, backend, operands, has_padded_queries=positions.query_lengths is not None)


def _plan(tiled: Tiled, options: Options, backend: Backend, operands: Operands) -> Plan:
    """The plan for operands that still have the public layout."""
    query, key, value = operands.query, operands.key, operands.value
    _, _, heads, head_size = query.shape
    _, _, kv_heads, value_size = value.shape
    has_bias_or_mask = operands.bias is not None or operands.mask is not None
    tile_sizes = options.config or tiled.default_config(query, key, value, has_bias_or_mask, options.window, backend)
    if options.is_invariant:
        tile_sizes = config.invariant(tile_sizes, backend)
    is_merged = tiled.merges_heads(operands)
    heads_per_register = 2 if is_merged and head_size % LANES else 1
    fitted = forward = tile_sizes.fitted(query, key, heads_per_register)
    if options.config is None and not has_bias_or_mask:
        widened = dataclasses.replace(fitted, heads=config.forward_heads(fitted, query, value, backend))
        forward = widened.fitted(query, key, heads_per_register)
    return Plan(
        policy=options.policy,
        backend=backend,
        config=fitted,
        forward_heads=forward.heads,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=value_size,
        scale=options.scale,
        soft_cap=options.soft_cap,
        has_bias=operands.bias is not None,
        merged_heads=is_merged,
        is_invariant=options.is_invariant,
    )


def _in_whole_tiles(operands: Operands, queries_too: bool) -> Operands:
    """Pads the keys, and perhaps the queries, so that no tile is cut down to fit. No query sees the padding."""
    query, key, value, bias, sinks, mask, intervals = operands
    queries = tiling.round_up(query.shape[1], LANES) if queries_too else query.shape[1]
    keys = tiling.round_up(key.shape[1], config.INVARIANT_TILE_KEYS)

    def tokens(x: jax.Array, length: int) -> jax.Array:
        x = gathered.as_array(x) if x.shape[1] < length else x
        return tiling.padded(x, length, *x.shape[2:])

    def like_scores(x: jax.Array) -> jax.Array:
        return tiling.padded(
            x, *(1 if own == 1 else size for own, size in zip(x.shape[2:], (queries, keys), strict=True))
        )

    start, stop, sees_all, ids = intervals
    if ids is not None:
        ids = masks.SegmentIds(tokens(ids.query, queries), tokens(ids.key, keys))
    bias, mask = jax.tree.map(like_scores, (bias, mask))
    return Operands(
        tokens(query, queries),
        tokens(key, keys),
        tokens(value, keys),
        bias,
        None if sinks is None else tokens(sinks, queries),
        mask,
        masks.Intervals(tokens(start, queries), tokens(stop, queries), tokens(sees_all, queries), ids),
    )


def _in_batches(attend: Callable[[Operands], Results], operands: Operands, most: int) -> Results:
    """`attend` on at most `most` examples at a time, if they have masks of their own."""
    batch = len(operands.intervals.start)
    if batch <= most:
        return attend(operands)
    per_example = operands._replace(
        key=gathered.as_array(operands.key),
        value=gathered.as_array(operands.value),
        bias=None if operands.bias is None else operands.bias.astype(jnp.float32),  # Its gradient may be a sum.
        sinks=None,
    )

    def one_batch(start: int) -> Results:
        own = jax.tree.map(lambda x: x if len(x) == 1 else x[start : start + most], per_example)
        return attend(own._replace(sinks=operands.sinks))

    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(one_batch, range(0, batch, most)))


def _should_fold_heads(operands: Operands) -> bool:
    """When decoding, the heads that share a key head become more queries of one head, and fill the lanes together."""
    _, queries, heads, _ = operands.query.shape
    _, _, kv_heads, _ = operands.key.shape
    group_size = heads // kv_heads
    same_for_all_heads_and_queries = all(x is None or x.shape[1:3] == (1, 1) for x in (operands.bias, operands.mask))
    return group_size > 1 and queries * group_size <= LANES and same_for_all_heads_and_queries


def _fold_heads(operands: Operands, group_size: int) -> Operands:
    """N heads of T queries become K heads of `group_size`·T queries."""
    _, queries, heads, _ = operands.query.shape
    folded_heads = heads // group_size
    folded_queries = group_size * queries

    def for_each_head(x: jax.Array) -> jax.Array:
        return jnp.tile(x, (1, group_size))

    start, stop, sees_all, ids = operands.intervals
    if ids is not None:
        ids = ids._replace(query=for_each_head(ids.query))
    return operands._replace(
        query=_regrouped(operands.query, folded_heads, folded_queries),
        sinks=None if operands.sinks is None else operands.sinks.reshape(folded_heads, folded_queries),
        intervals=masks.Intervals(for_each_head(start), for_each_head(stop), for_each_head(sees_all), ids),
    )


def _regrouped(x: Float[Array, "B T N H"], heads: int, queries: int) -> Float[Array, "B queries heads H"]:
    """Lines up all the queries, head after head, and cuts them anew into `heads` heads."""
    return x.swapaxes(1, 2).reshape(len(x), heads, queries, -1).swapaxes(1, 2)
