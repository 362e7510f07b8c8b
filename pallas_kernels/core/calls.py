"""Splits a call into what is static and what is an array, so that it can be jitted and differentiated."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from pallas_kernels.core.types import ShapeAndDtype

Key = Any  # An argument's name, or its position.
Inputs = Mapping[str, Any] | Sequence[Any]  # Keyword or positional arguments.
Arrays = dict[Key, PyTree]


@dataclasses.dataclass(frozen=True)
class BoundFunction:
    """`function` with the arguments that hold no array bound to it. Equal ones share a compilation."""

    function: Callable[..., PyTree]
    static: tuple[tuple[Key, Any], ...]

    def __call__(self, arrays: Arrays) -> PyTree:
        given = dict(self.static) | arrays
        positions = sorted(key for key in given if isinstance(key, int))
        positional = [given.pop(position) for position in positions]
        return self.function(*positional, **given)

    def with_gradients(
        self, arrays: Arrays, cotangent: PyTree = None, wrt: Collection[Key] | None = None
    ) -> tuple[PyTree, Arrays]:
        """The output, and the gradients of the float arguments (or of `wrt`). The cotangent defaults to ones."""
        chosen = {key: x for key, x in arrays.items() if wrt is None or key in wrt}
        floats = jax.tree.map(lambda x: x if is_float(x) else None, chosen)
        floats = {key: x for key, x in floats.items() if jax.tree.leaves(x)}

        def of_floats(moved: Arrays) -> PyTree:
            # An argument may be a pytree with integer leaves, which stay as they were.
            original = {key: arrays[key] for key in moved}
            return self(arrays | jax.tree.map(lambda old, new: old if new is None else new, original, moved))

        def seed(out: jax.Array, given: jax.Array | None = None) -> jax.Array | np.ndarray:
            if not is_float(out):
                return np.zeros(out.shape, jax.dtypes.float0)
            if given is None:
                return jnp.ones_like(out)
            sharding = jax.typeof(out).sharding
            given = given.astype(out.dtype)
            return jax.reshard(given, sharding) if sharding.mesh.explicit_axes else given

        outputs, pull_back = jax.vjp(of_floats, floats)
        seeds = jax.tree.map(seed, outputs) if cotangent is None else jax.tree.map(seed, outputs, cotangent)
        (gradients,) = pull_back(seeds)
        return outputs, gradients


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_abstract(argument: PyTree) -> bool:
    """Whether any of its arrays is only a shape and a dtype."""
    return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(argument))


def is_float(x: ShapeAndDtype) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def bind(function: Callable[..., PyTree], inputs: Inputs, **options: object) -> tuple[BoundFunction, Arrays]:
    """`function` bound to `options` and to those `inputs` that hold no array; and the other inputs."""
    items: Arrays = dict(inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs))
    arrays = {key: x for key, x in items.items() if any(map(is_array, jax.tree.leaves(x)))}
    static = {key: x for key, x in items.items() if key not in arrays} | options
    return BoundFunction(function, tuple(static.items())), arrays
