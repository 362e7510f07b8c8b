"""Works out, on demand, values that follow from a function's concrete arguments: group offsets, say."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.analysis.walker import Eqn


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A concrete `array`, or result number `index` of `eqn` on `args`."""

    array: Any = None
    eqn: Eqn = None
    args: Sequence["Known"] = ()
    index: int = 0


def given(value: Any) -> Known | None:
    return None if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer) else Known(value)


def results(eqn: Eqn, args: Sequence[Known | None]) -> list[Known | None]:
    """Kernels, foreign code and anything with effects are never run."""
    known = [x for x in args if x is not None]
    inside = (
        [eqn, *(e for inner in walker.nested(eqn) for e in walker.equations(inner))] if len(known) == len(args) else []
    )
    names = {e.primitive.name for e in inside}
    if (
        not inside
        or eqn.effects
        or names & {"pallas_call", "shard_map", "axis_index"}
        or any(map(primitives.is_foreign, names))
    ):
        return [None] * len(eqn.outvars)
    return [Known(None, eqn, known, i) for i in range(len(eqn.outvars))]


def evaluate(wanted: dict[int, Known]) -> dict[int, np.ndarray]:
    """Runs only what `wanted` depends on, one operation at a time, so that later estimates reuse the compilations."""
    order: dict[Known, None] = {}
    stack = list(wanted.values())
    while stack:
        if missing := [x for x in stack[-1].args if x not in order]:
            stack += missing
        else:
            order[stack.pop()] = None
    values: dict[Known, Any] = {}
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        for x in order:
            values[x] = x.array if x.eqn is None else walker.bind(x.eqn, [values[arg] for arg in x.args])[x.index]
    return {key: np.asarray(values[x]) for key, x in wanted.items()}
