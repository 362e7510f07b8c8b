"""The most HBM that a program holds at once, if XLA runs its equations in their order.

An array lives from the equation that makes it to the last that reads it. Arguments live throughout, unless they are
donated. Elementwise work is fused into its consumers, and so takes no memory, unless that would keep more alive than
its own result. A result takes the place of an operand that ends there, where XLA allows that.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.typing import ArrayLike

from pallas_kernels.analysis import primitives, walker
from pallas_kernels.analysis.cost import fusion
from pallas_kernels.analysis.cost.splits import Splits
from pallas_kernels.analysis.walker import Eqn, EqnPath, Jaxpr, Var

_FUSIBLE = fusion.FUSED | fusion.READS_PART | fusion.RELAYOUTS | primitives.names("get reshard swap")
# These can compute their operands as they go. The rest, such as kernels and loops, need theirs in HBM.
_FUSING = (
    _FUSIBLE
    | primitives.DOTS
    | primitives.names("argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
)
_OVERWRITING = primitives.names("cumsum freeze new_ref pmax pmin psum psum_invariant sort")


class Peak(NamedTuple):
    """The moment at which a program holds the most.

    Attributes:
      nbytes: how much one device then holds.
      argument_bytes: how much of that is arguments and constants.
      largest_bytes: the size of the largest of the other arrays.
      largest_path: the equation that made it. It is empty if there is none.
    """

    nbytes: int = 0
    argument_bytes: int = 0
    largest_bytes: int = 0
    largest_path: EqnPath = ()


def peak(jaxpr: Jaxpr, splits: Splits, on: str, updated: Collection[int]) -> Peak:
    """The peak of `jaxpr` on the chip `on`. The inputs at the positions `updated` are replaced in place."""
    inputs = enumerate(walker.inputs(jaxpr))
    args = [_Array(splits.nbytes(var), is_kept=position not in updated) for position, var in inputs]
    return _Recorder(splits, on, enclosing=()).peak(jaxpr, args)


@dataclasses.dataclass(eq=False)
class _Array:
    nbytes: int
    is_kept: bool = False  # Whether its owner needs it after the program, as a caller does an argument.
    path: EqnPath = ()  # The equation that makes it, if one does.
    last_use: int = -1  # The number of the last step that reads it.
    must_be_stored: bool = False


class _Step(NamedTuple):
    reads: list[_Array]
    writes: list[_Array]
    is_fusible: bool
    overwrites: list[_Array]  # Those of `reads` whose place a result can take.
    inside: Peak  # What a loop's body or a branch holds besides the step's own operands and results.


class _Recorder(walker.Walker[_Array]):
    """Lists the steps of a program, a loop's body or a branch, with calls inlined."""

    def __init__(self, splits: Splits, on: str, enclosing: EqnPath) -> None:
        self.path = enclosing
        self._splits = splits
        self._on = on
        self._steps: list[_Step] = []
        self._constants: dict[int, _Array] = {}

    def peak(self, jaxpr: Jaxpr, args: Sequence[_Array]) -> Peak:
        """Walks `jaxpr`, whose results end in HBM."""
        for result in self.walk(jaxpr, args):
            result.is_kept = result.must_be_stored = True
        return _simulate(self._steps, [*args, *self._constants.values()])

    def _record(
        self, reads: list[_Array], outputs: Sequence[Var], overwrites: list[_Array], inside: Peak | None = None
    ) -> list[_Array]:
        name = self.path[-1].primitive.name
        for array in reads:
            array.last_use = len(self._steps)
            array.must_be_stored |= name not in _FUSING
        writes = [_Array(self._splits.nbytes(var), path=self.path) for var in outputs]
        self._steps.append(_Step(reads, writes, name in _FUSIBLE, overwrites, inside or Peak()))
        return writes

    def _inside(self, jaxpr: Jaxpr, args: Sequence[_Array], counted_outside: Sequence[Var]) -> Peak:
        """The peak of a body, without those of its results that the enclosing step writes."""
        found = _Recorder(self._splits, self._on, self.path).peak(jaxpr, args)
        return found._replace(nbytes=max(found.nbytes - sum(map(self._splits.nbytes, counted_outside)), 0))

    def constant(self, value: ArrayLike) -> _Array:
        nbytes = getattr(value, "nbytes", 0) if getattr(value, "shape", ()) else 0
        return self._constants.setdefault(id(value), _Array(nbytes, is_kept=True))

    def primitive(self, eqn: Eqn, args: list[_Array]) -> Sequence[_Array]:
        name = eqn.primitive.name
        is_renaming = name in primitives.ANNOTATIONS or name in ("optimization_barrier", "reshard")
        if is_renaming or fusion.keeps_layout(eqn):
            return list(map(self._resharded, args, eqn.outvars))
        if fusion.updates_in_place(eqn):
            operand, *updates = args
            must_be_stored = [x.must_be_stored for x in updates]
            results = self._record(args, eqn.outvars, overwrites=[operand])
            for update, was_stored in zip(updates, must_be_stored, strict=True):
                update.must_be_stored = was_stored
            return results
        if name in primitives.ELEMENTWISE or name in _OVERWRITING:
            return self._record(args, eqn.outvars, overwrites=args)
        aliases = dict(eqn.params.get("input_output_aliases") or ())
        bounds = getattr(eqn.params.get("grid_mapping"), "num_dynamic_grid_bounds", 0)  # Aliases do not count these.
        return self._record(args, eqn.outvars, overwrites=[args[bounds + position] for position in aliases])

    def _resharded(self, array: _Array, var: Var) -> _Array:
        """The same memory, unless `var` needs more of the array than the device has."""
        if self._splits.nbytes(var) <= array.nbytes or not array.nbytes:
            return array
        (gathered,) = self._record([array], [var], overwrites=[])
        gathered.must_be_stored = True
        return gathered

    def on_jit(self, eqn: Eqn, args: list[_Array]) -> Sequence[_Array]:
        for array, is_donated in zip(args, eqn.params["donated_invars"], strict=True):
            array.is_kept &= not is_donated
        return self.walk(eqn.params["jaxpr"], args)

    def on_shard_map(self, eqn: Eqn, args: list[_Array]) -> Sequence[_Array]:
        body = eqn.params["jaxpr"]
        return self.walk(body, list(map(self._resharded, args, walker.inputs(body))))

    def on_cond(self, eqn: Eqn, args: list[_Array]) -> Sequence[_Array]:
        peaks = [self._inside(x, _held_outside(len(args) - 1), eqn.outvars) for x in walker.branches(eqn, self._on)]
        inside = max(peaks, key=lambda x: x.nbytes, default=Peak())
        return self._record(args, eqn.outvars, overwrites=args, inside=inside)

    def _loop(self, eqn: Eqn, args: list[_Array], body: Jaxpr, num_consts: int, carry: list[_Array]) -> list[_Array]:
        """The carry is updated in place, and a scan's slices are read from and written to the whole arrays."""
        carried = [_Array(self._splits.nbytes(var)) for var in eqn.outvars[: len(carry)]]
        num_xs = len(walker.inputs(body)) - num_consts - len(carry)
        inputs = _held_outside(num_consts) + carried + _held_outside(num_xs)
        inside = self._inside(body, inputs, counted_outside=eqn.outvars[: len(carry)])
        return self._record(args, eqn.outvars, overwrites=carry, inside=inside)

    def on_scan(self, eqn: Eqn, args: list[_Array]) -> Sequence[_Array]:
        consts, carry, _ = walker.scan_operands(eqn, args)
        return self._loop(eqn, args, eqn.params["jaxpr"], len(consts), carry)

    def on_while(self, eqn: Eqn, args: list[_Array]) -> Sequence[_Array]:
        _, consts, carry = walker.while_operands(eqn, args)
        return self._loop(eqn, args, eqn.params["body_jaxpr"], len(consts), carry)


def _held_outside(count: int) -> list[_Array]:
    """Inputs of a body whose memory the enclosing program counts."""
    return [_Array(nbytes=0, is_kept=True) for _ in range(count)]


def _fuse(steps: Sequence[_Step]) -> dict[_Array, set[_Array]]:
    """The arrays that are never stored, each with the stored ones that it is computed from. Those then live longer."""
    fused: dict[_Array, set[_Array]] = {}
    for step in steps:
        sources = _stored(step.reads, fused)
        for result in step.writes:
            prolonged = [x for x in sources if not x.is_kept and x.last_use < result.last_use]
            if step.is_fusible and not result.must_be_stored and sum(x.nbytes for x in prolonged) <= result.nbytes:
                fused[result] = sources
                for source in prolonged:
                    source.last_use = result.last_use
    return fused


def _stored(arrays: Sequence[_Array], fused: dict[_Array, set[_Array]]) -> set[_Array]:
    """What must be in HBM for `arrays` to be read."""
    return set().union(*(fused.get(array, {array}) for array in arrays))


def _simulate(steps: Sequence[_Step], inputs: Sequence[_Array]) -> Peak:
    fused = _fuse(steps)
    live = dict.fromkeys(inputs)  # A set that keeps its order.
    live_bytes = sum(x.nbytes for x in live)
    highest = Peak(live_bytes, argument_bytes=live_bytes)
    for number, step in enumerate(steps):
        written = [x for x in step.writes if x not in fused]
        written_bytes = sum(x.nbytes for x in written)
        live |= dict.fromkeys(written)
        live_bytes += written_bytes

        touched = _stored(step.reads, fused).union(written)
        ending = {x for x in touched if x.last_use <= number and not x.is_kept}
        reused_bytes = min(sum(x.nbytes for x in ending & _stored(step.overwrites, fused)), written_bytes)
        held = live_bytes - reused_bytes + step.inside.nbytes
        if held > highest.nbytes:
            highest = _described(held, live, step.inside)

        for array in ending:
            del live[array]
            live_bytes -= array.nbytes
    return highest


def _described(nbytes: int, live: Collection[_Array], inside: Peak) -> Peak:
    argument_bytes = sum(x.nbytes for x in live if not x.path)
    largest = max((x for x in live if x.path), key=lambda x: x.nbytes, default=_Array(nbytes=0))
    if inside.largest_bytes > largest.nbytes:
        return Peak(nbytes, argument_bytes, inside.largest_bytes, inside.largest_path)
    return Peak(nbytes, argument_bytes, largest.nbytes, largest.path)
