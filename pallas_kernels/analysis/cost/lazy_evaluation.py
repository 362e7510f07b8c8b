"""Computes lazy values, for many devices and iterations at once, and on this machine's one device whatever the mesh."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from pallas_kernels.analysis import evaluator, primitives, walker
from pallas_kernels.analysis.cost import lazy_values
from pallas_kernels.analysis.cost.lazy_values import (
    Across,
    Derived,
    Given,
    Index,
    LazyValue,
    Result,
    TripCount,
    Unknown,
)
from pallas_kernels.analysis.walker import Eqn

_BATCH = 256  # The cases that one call of the compiled function can take.


class Distinct(NamedTuple):
    """The values in many cases, of which most are often alike.

    Attributes:
      values: each list of values that occurs, in the order of its first case.
      of_case: the position in `values` for each case.
    """

    values: list[list[np.ndarray]]
    of_case: Int[np.ndarray, " cases"]


class Graph:
    """Some lazy values, and all that they depend on. Graphs of the same form are equal, and are compiled once.

    Attributes:
      wanted: the values.
      indices: the indices that they depend on.
      unknowns: the unknown arrays that they depend on.
      arrays: the given arrays that they depend on. Given scalars are part of the form.
    """

    def __init__(self, wanted: Sequence[LazyValue]) -> None:
        self.wanted = wanted
        self._nodes = lazy_values.dependencies_first(wanted)
        self.indices = [x for x in self._nodes if isinstance(x, Index) and any(x in y.indices for y in wanted)]
        self.unknowns = [x for x in self._nodes if isinstance(x, Unknown)]
        self._givens = [x for x in self._nodes if isinstance(x, Given) and not _is_number(x.array)]
        self.arrays = [x.array for x in self._givens]

        numbers = {node: number for number, node in enumerate(self._nodes)}
        steps = tuple((_form(node), *(numbers[x] for x in node.operands)) for node in self._nodes)
        self._form = (steps, tuple(numbers[x] for x in wanted))
        self._hash = hash(self._form)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._form == other._form)

    def evaluate(self, cases: Int[np.ndarray, "cases indices"], stand_ins: Sequence[np.ndarray]) -> Distinct:
        """The values at each row of `indices`, with `stand_ins` in the place of `unknowns`."""
        if all(isinstance(x, Given) for x in self.wanted):
            values = [np.asarray(x.array) for x in self.wanted if isinstance(x, Given)]
            return Distinct([values], np.zeros(len(cases), int))
        if not self.indices and len(cases) > 1:
            return Distinct(self.evaluate(cases[:1], stand_ins).values, np.zeros(len(cases), int))

        inputs = [*map(_on_the_host, self.arrays), *stand_ins]
        positions: dict[bytes, int] = {}
        distinct = Distinct([], np.zeros(len(cases), int))
        for start in range(0, len(cases), _BATCH):
            batch = cases[start : start + _BATCH]
            padded = np.resize(batch, (_BATCH, batch.shape[1])).astype(np.int32)
            with _without_a_mesh():
                stacks = [np.asarray(x) for x in _compiled(self)(padded, np.int32(len(batch)), inputs)]
            for row in range(len(batch)):
                values = [x[row, ...] for x in stacks]
                position = positions.setdefault(b"".join(x.tobytes() for x in values), len(positions))
                if position == len(distinct.values):
                    distinct.values.append([x.copy() for x in values])
                distinct.of_case[start + row] = position
        return distinct

    def for_each_case(self, cases: Int[Array, "batch indices"], count: Array, inputs: Sequence[Array]) -> list[Array]:
        """The JAX function: each wanted value, stacked over the first `count` cases."""
        shared: dict[LazyValue, Array] = dict(zip([*self._givens, *self.unknowns], inputs, strict=True))
        _compute(self._nodes, shared)
        if not self.indices:
            return [jnp.asarray(shared[x])[None] for x in self.wanted]

        def one_case(row: Array) -> list[Array]:
            known: dict[LazyValue, Array] = shared | dict(zip(self.indices, row, strict=True))
            _compute(self._nodes, known)
            return [jnp.asarray(known[x]) for x in self.wanted]

        def add_case(row: Array, stacks: list[Array]) -> list[Array]:
            return [stack.at[row].set(x) for stack, x in zip(stacks, jitted(cases[row]), strict=True)]

        jitted = jax.jit(one_case)  # So that it is traced once.
        empty = [jnp.zeros((len(cases), *x.shape), x.dtype) for x in jitted.eval_shape(cases[0])]
        return lax.fori_loop(jnp.int32(0), count, add_case, empty)


@functools.lru_cache(maxsize=128)
def _compiled(graph: Graph) -> Callable[..., list[Array]]:
    """What runs only once is not worth the optimiser's time."""
    runs_once = not graph.indices and not graph.unknowns
    return jax.jit(graph.for_each_case, compiler_options={"xla_backend_optimization_level": 0 if runs_once else 2})


@contextlib.contextmanager
def _without_a_mesh() -> Iterator[None]:
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def _is_number(x: ArrayLike) -> bool:
    return np.ndim(x) == 0 and not _is_random_key(x)


def _is_random_key(x: ArrayLike) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", bool), jax.dtypes.prng_key)


def _on_the_host(x: ArrayLike) -> ArrayLike:
    """An array may be spread over the user's mesh."""
    if isinstance(x, jax.Array) and _is_random_key(x):
        data = np.asarray(jax.random.key_data(x))
        return jax.random.wrap_key_data(jnp.asarray(data), impl=jax.random.key_impl(x))
    return np.asarray(x)


def _form(node: LazyValue) -> Hashable:
    """What a node does with its operands."""
    if isinstance(node, Result):
        return node.equation, node.position
    if isinstance(node, Derived):
        return node.function
    if isinstance(node, Index):
        return Index, node.size
    if isinstance(node, Given) and _is_number(node.array):
        number = np.asarray(node.array)
        return number.dtype, number.tobytes()
    return type(node).__name__


def _compute(nodes: Sequence[LazyValue], known: dict[LazyValue, Array]) -> None:
    """Adds to `known` each of `nodes` whose indices are in it. The nodes are in topological order."""
    for node in nodes:
        if node not in known and all(index in known for index in node.indices):
            known[node] = _value(node, known)


def _value(node: LazyValue, known: Mapping[LazyValue, Array]) -> Array:
    if isinstance(node, Result):
        return _Evaluator().run(node.equation.eqn, [known[x] for x in node.operands])[node.position]
    if isinstance(node, Derived):
        return node.function(*(known[x] for x in node.operands))
    if isinstance(node, Given):
        return jnp.asarray(np.asarray(node.array))

    operand, index = node.operands
    assert isinstance(index, Index)

    def operand_at(position: Array) -> Array:
        there = {x: value for x, value in known.items() if index not in x.indices} | {index: position}
        _compute(lazy_values.dependencies_first([operand]), there)
        return there[operand]

    def continues(iteration: Array) -> Array:
        return (iteration < index.size) & jnp.any(operand_at(iteration))

    if isinstance(node, Across):
        return lax.map(operand_at, jnp.arange(index.size, dtype=jnp.int32))
    assert isinstance(node, TripCount)
    return lax.while_loop(continues, lambda iteration: iteration + 1, jnp.int32(0))


class _Evaluator(evaluator.Evaluator):
    """Applies equations with every trace of their mesh removed."""

    def constant(self, value: ArrayLike) -> Array:
        return jnp.asarray(_on_the_host(value))

    def primitive(self, eqn: Eqn, args: list[Array]) -> Sequence[Array]:
        if eqn.primitive.name in primitives.ANNOTATIONS or eqn.primitive.name == "reshard":
            return args
        return walker.bind(evaluator.on_one_device(eqn), args)

    def on_cond(self, eqn: Eqn, args: list[Array]) -> Sequence[Array]:
        which, *operands = args
        return lax.switch(which, [functools.partial(self.walk, x) for x in eqn.params["branches"]], operands)
