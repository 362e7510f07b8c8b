"""A function together with its arguments, in a form that can be jitted and differentiated."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Inputs = Mapping[str, Any] | Sequence[Any]
Arrays = dict[Any, Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """`function` with the arguments that hold no array bound to it. Equal calls share a compilation."""

    function: Callable[..., Any]
    static: tuple[tuple[Any, Any], ...]

    def __call__(self, arrays: Arrays) -> Any:
        given = dict(self.static) | arrays
        positional = [given.pop(i) for i in range(sum(isinstance(key, int) for key in given))]
        return self.function(*positional, **given)

    def with_gradients(self, arrays: Arrays, cotangent: Any = None, wrt: Collection[Any] | None = None) -> Any:
        """The output, and the gradients of the float arguments (or of `wrt`). The cotangent defaults to ones."""
        moved = {key: x for key, x in arrays.items() if (is_float(x) if wrt is None else key in wrt)}
        out, pull = jax.vjp(lambda moved: self(arrays | moved), moved)
        if cotangent is None:
            return out, pull(jax.tree.map(jnp.ones_like, out))[0]
        return out, pull(jax.tree.map(lambda g, x: g.astype(x.dtype), cotangent, out))[0]


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_float(tree: Any) -> bool:
    return all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(tree))


def bind(function: Callable[..., Any], inputs: Inputs, **options: Any) -> tuple[Call, Arrays]:
    """Splits keyword or positional `inputs` into a `Call` and its arrays."""

    def holds_arrays(tree: Any) -> bool:
        leaves = jax.tree.leaves(tree)
        return bool(leaves) and all(map(is_array, leaves))

    items: Arrays = dict(inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs))
    arrays = {key: x for key, x in items.items() if holds_arrays(x)}
    static = {key: x for key, x in items.items() if key not in arrays} | options
    return Call(function, tuple(static.items())), arrays
