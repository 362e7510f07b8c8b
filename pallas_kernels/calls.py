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
        chosen = {key: x for key, x in arrays.items() if wrt is None or key in wrt}
        floats = jax.tree.map(lambda x: x if is_float(x) else None, chosen)

        def of_floats(moved: Arrays) -> Any:
            given = {key: arrays[key] for key in moved}
            return self(arrays | jax.tree.map(lambda x, new: x if new is None else new, given, moved))

        def seed(x: jax.Array, g: Any = None) -> Any:
            return (
                (jnp.ones_like(x) if g is None else g.astype(x.dtype))
                if is_float(x)
                else np.zeros(x.shape, jax.dtypes.float0)
            )

        out, pull = jax.vjp(of_floats, {key: x for key, x in floats.items() if jax.tree.leaves(x)})
        return out, pull(jax.tree.map(seed, out) if cotangent is None else jax.tree.map(seed, out, cotangent))[0]


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def bind(function: Callable[..., Any], inputs: Inputs, **options: Any) -> tuple[Call, Arrays]:
    """Splits keyword or positional `inputs` into a `Call` and its arrays."""

    items: Arrays = dict(inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs))
    arrays = {key: x for key, x in items.items() if any(map(is_array, jax.tree.leaves(x)))}
    static = {key: x for key, x in items.items() if key not in arrays} | options
    return Call(function, tuple(static.items())), arrays
