"""Traces a user's call to a jaxpr, whatever its arguments hold besides arrays."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from pallas_kernels.analysis import disguise
from pallas_kernels.analysis.walker import Jaxpr
from pallas_kernels.core import calls, chips
from pallas_kernels.core.types import HostOrDeviceArray

Argument = HostOrDeviceArray | jax.ShapeDtypeStruct


class Outputs(NamedTuple):
    """What a call gives back.

    Attributes:
      result: what the function returns.
      updates: the arrays that it left in its own arguments in place of the original ones, by their position among the
        leaves of `(fn, args, kwargs)`. Flax's NNX updates a model that way.
    """

    result: PyTree
    updates: dict[int, jax.Array]


class Traced(NamedTuple):
    """A traced call.

    Attributes:
      jaxpr: the call as a function of `arrays`.
      arrays: the arrays among its arguments.
      output_tree: makes `Outputs` of the jaxpr's outputs.
      updated: the positions in `arrays` of those that the call replaces in its own arguments.
    """

    jaxpr: Jaxpr
    arrays: list[Argument]
    output_tree: jax.tree_util.PyTreeDef
    updated: set[int]


@contextlib.contextmanager
def for_chip(on: str, emulated: bool = False) -> Iterator[None]:
    """A context in which both our ops and the user's own code are traced as on a TPU, or on "h100"."""
    with chips.targeting_if_tpu(on, emulated), disguise.as_chip(on):
        yield


def trace(fn: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree) -> Traced:
    """Traces `fn(*args, **kwargs)`. Leaves that are not arrays are static. `fn` may be a pytree too."""
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    arrays = {position: leaf for position, leaf in enumerate(leaves) if calls.is_array(leaf)}

    def flat(tracers: dict[int, jax.Array]) -> Outputs:
        call = jax.tree.unflatten(tree, [tracers.get(position, leaf) for position, leaf in enumerate(leaves)])
        fn, args, kwargs = call
        result = fn(*args, **kwargs)
        updates = {
            position: leaf
            for position, leaf in enumerate(jax.tree.leaves(call))
            if calls.is_array(leaf) and leaf is not tracers.get(position)
        }
        return Outputs(result, updates)

    jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(arrays)
    updated = {number for number, position in enumerate(arrays) if position in shapes.updates}
    return Traced(jaxpr, list(arrays.values()), jax.tree.structure(shapes), updated)
