"""The base of the walkers that run a jaxpr as ordinary JAX code, on one device whatever its mesh."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.analysis import walker
from pallas_kernels.analysis.walker import Eqn


def on_one_device(eqn: Eqn) -> Eqn:
    """The equation without the sharding of its result."""
    placed = {key: None for key in ("sharding", "out_sharding") if eqn.params.get(key) is not None}
    return eqn.replace(params=eqn.params | placed) if placed else eqn


def is_batched_while(eqn: Eqn) -> bool:
    """Under `vmap`, each example may have a condition of its own."""
    return bool(walker.body_of(eqn.params["cond_jaxpr"]).outvars[0].aval.shape)


class Evaluator(walker.Walker[jax.Array]):
    """Its values are arrays or tracers. Loops are traced again, since their types hold the mesh and the dtypes."""

    def run(self, eqn: Eqn, args: list[jax.Array]) -> Sequence[jax.Array]:
        """One equation, of any kind."""
        return self._dispatch(eqn, args)

    def on_scan(self, eqn: Eqn, args: list[jax.Array]) -> Sequence[jax.Array]:
        consts, initial, xs = walker.scan_operands(eqn, args)

        def step(carry: list[jax.Array], x: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            results = self.walk(eqn.params["jaxpr"], consts + carry + x)
            return results[: len(carry)], results[len(carry) :]

        final, ys = lax.scan(step, initial, xs, eqn.params["length"], eqn.params["reverse"])
        return final + ys

    def on_while(self, eqn: Eqn, args: list[jax.Array]) -> Sequence[jax.Array]:
        cond_consts, body_consts, initial = walker.while_operands(eqn, args)

        def continues(carry: list[jax.Array]) -> jax.Array:
            return self.walk(eqn.params["cond_jaxpr"], cond_consts + carry)[0]

        def step(carry: list[jax.Array]) -> list[jax.Array]:
            stepped = self.walk(eqn.params["body_jaxpr"], body_consts + carry)
            if not is_batched_while(eqn):
                return stepped
            mask = continues(carry)  # An example that has finished keeps its carry.
            masks = (lax.broadcast_in_dim(mask, x.shape, range(mask.ndim)) for x in stepped)
            return list(map(lax.select, masks, stepped, carry))

        return lax.while_loop(lambda carry: jnp.any(continues(carry)), step, initial)
