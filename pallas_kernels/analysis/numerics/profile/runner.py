"""Runs a program one equation at a time, on the chip's values and their shadows. See `blame.py` for the method."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.analysis import evaluator, findings, primitives, walker
from pallas_kernels.analysis.findings import Place
from pallas_kernels.analysis.numerics.profile import blame, causes, retracing
from pallas_kernels.analysis.numerics.profile.blame import Array, Evaluate, NonFinite, Piece, Shares, Source, Value
from pallas_kernels.analysis.numerics.profile.retracing import Retracer, widened
from pallas_kernels.analysis.walker import Eqn, Jaxpr

T = TypeVar("T")
_LOOPS = ("pallas_call", "scan", "while")


def on_host(x: Any) -> Array:
    dtype = jax.typeof(x).dtype if isinstance(x, bool | int | float | complex) else x.dtype
    return x if jnp.issubdtype(dtype, jax.dtypes.extended) else np.asarray(x, dtype)


def count_steps(jaxpr: Jaxpr) -> int:
    """About how many equations a run takes, for the progress bar."""
    return sum(1 + _steps_inside(eqn) for eqn in walker.body_of(jaxpr).eqns)


def _steps_inside(eqn: Eqn) -> int:
    return eqn.params.get("length", 1) * sum(map(count_steps, walker.nested(eqn)))


class Runner(walker.Walker[Value]):
    """Walks a program on `Value`s.

    Attributes:
      first_non_finite: the first NaN or infinity that the user's own code made, whether or not it mattered.
      unseen: the primitives that run foreign code, whose own rounding is not measured.
    """

    forgets_dead_values = True

    def __init__(self, on: str, advance: Callable[[int], None]) -> None:
        self.first_non_finite: NonFinite | None = None
        self.unseen: dict[str, None] = {}
        self._on = on
        self._advance = advance
        self._events = itertools.count()
        self._made: dict[tuple[Any, ...], Any] = {}

    def _once(self, key: tuple[Any, ...], make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _place(self) -> Place:
        return self._once(("place", *self.path), lambda: findings.place(self.path))

    def _source(self, cause: str) -> Source:
        is_backward = self._once(("is backward", *self.path), lambda: primitives.is_backward(self.path))
        return Source(self._place(), cause, is_backward)

    def constant(self, value: ArrayLike) -> Value:
        return Value(on_host(value))

    def _dispatch(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        self._advance(1)
        if eqn.primitive.name not in _LOOPS or self._once(
            ("is the user's", eqn), lambda: findings.has_users_lines(eqn)
        ):
            return super()._dispatch(eqn, args)

        # All of a library's loop has one line of the user's to blame, so it is compiled and runs whole.
        def compiled(on: str | None) -> Evaluate:
            return self._once(("compiled", eqn, on), lambda: jax.jit(functools.partial(Retracer(on).run, eqn)))

        results = self._apply(eqn, args, compiled(self._on), compiled(None))
        self._advance(_steps_inside(eqn))
        return results

    def primitive(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        if name in retracing.PASSED_ON:
            return args
        if not eqn.outvars:  # Such as a print, which should not run several times.
            return []
        if primitives.is_foreign(name):
            self.unseen[name] = None
        on_the_chip = functools.partial(retracing.on_the_chip, eqn, on=self._on)
        return self._apply(eqn, args, on_the_chip, functools.partial(retracing.in_float64, eqn))

    # One equation.

    def _apply(
        self, eqn: Eqn | None, args: Sequence[Value], on_the_chip: Evaluate, in_float64: Evaluate
    ) -> list[Value]:
        """With no equation, it only moves values."""

        def evaluate(operands: Sequence[Array]) -> list[Array]:
            return list(map(on_host, in_float64(list(operands))))

        chip = list(map(on_host, on_the_chip([x.chip for x in args])))
        is_exact = eqn is None or eqn.primitive.name in primitives.MOVES or not _touches_floats(eqn)
        has_errors = any(x.parts for x in args)
        if is_exact and not has_errors:
            return [Value(x, origin=self._origin(None, args, x)) for x in chip]

        unrounded = list(map(widened, chip)) if is_exact else evaluate([widened(x.chip) for x in args])
        exact = evaluate([x.exact() for x in args]) if has_errors else unrounded
        inherited = blame.passed_on(evaluate, args, exact, unrounded) if has_errors else [[] for _ in chip]

        def result(chip: Array, unrounded: Array, exact: Array, pieces: list[Piece]) -> Value:
            if eqn is not None and not is_exact:
                error, size = blame.difference(widened(chip), unrounded)
                if size:
                    source = self._source(causes.of_own_error(eqn, self._on, chip, unrounded, size))
                    pieces = [*pieces, Piece(error, size, {source: 1.0})]
            if eqn is not None and pieces:
                pieces = self._magnified(eqn, args, exact, pieces)
            return blame.with_pieces(chip, exact, pieces, self._origin(None if is_exact else eqn, args, chip))

        return list(map(result, chip, unrounded, exact, inherited))

    def _magnified(self, eqn: Eqn, args: Sequence[Value], exact: Array, pieces: list[Piece]) -> list[Piece]:
        """A line that makes much of ordinary rounding takes the blame for it. A real fault before it keeps its own."""
        is_choice = causes.is_a_choice(eqn, exact)
        if not is_choice and not causes.cancels(eqn, args, exact):
            return pieces
        here = self._source("flipped-choice" if is_choice else "cancellation")

        def moved(source: Source) -> Source:
            if source.cause in causes.ORDINARY:
                return here
            if is_choice and source.cause not in ("flipped-choice", "overflow", "underflow"):
                return source._replace(cause="flipped-choice", choice=here.place)
            return source

        def relabelled(shares: Shares) -> Shares:
            return blame.mixed([(share, {moved(source): 1.0}) for source, share in shares.items()])

        return [x._replace(shares=relabelled(x.shares)) for x in pieces]

    def _origin(self, eqn: Eqn | None, args: Sequence[Value], result: Array) -> NonFinite | None:
        """An infinity that came as a constant or an argument, as a mask's does, was not made."""
        earliest = min((x.origin for x in args if x.origin), default=None)
        if (eqn is None and earliest is None) or not blame.is_inexact(result) or np.isfinite(result).all():
            return None
        if earliest is not None or eqn is None:
            return earliest
        is_nan = np.isnan(result).any()
        given = [x.chip for x in args if blame.is_inexact(x.chip)]
        if any((np.isnan(x) if is_nan else ~np.isfinite(x)).any() for x in given):
            return None
        made = NonFinite(next(self._events), self._place(), "a NaN" if is_nan else "an infinity")
        if self.first_non_finite is None and made.place.inside is None:
            self.first_non_finite = made
        return made

    def _moved(self, function: Callable[..., Array], *args: Value) -> Value:
        def run(arrays: Sequence[Array]) -> list[Array]:
            return [function(*arrays)]

        return self._apply(None, args, run, run)[0]

    # Branches and loops. The chip and the shadow each take their own way.

    def _apart(self, choice: Value, on_chip: Sequence[Value], in_shadow: Sequence[Value]) -> list[Value]:
        def joined(a: Value, b: Value) -> Value:
            exact = b.exact()
            piece = Piece(*blame.difference(widened(a.chip), exact), choice.shares())
            return blame.with_pieces(a.chip, exact, [piece], a.origin)

        return list(map(joined, on_chip, in_shadow))

    def on_cond(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        which, *operands = args
        branches = walker.branches(eqn, self._on)
        taken, exact = (branches[np.clip(x, 0, len(branches) - 1)] for x in (which.chip, which.exact()))
        results = self.walk(taken, operands)
        return results if taken is exact else self._apart(which, results, self.walk(exact, operands))

    def on_while(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        if evaluator.is_batched_while(eqn):
            return self._as_plain_code(eqn, args)
        cond_consts, body_consts, carry = walker.while_operands(eqn, args)
        ends: dict[str, list[Value]] = {}
        flipped = None
        while True:
            (goes_on,) = self.walk(eqn.params["cond_jaxpr"], cond_consts + carry)
            flipped = flipped or (goes_on if goes_on.parts else None)
            ends |= {
                side: carry
                for side, x in (("chip", goes_on.chip), ("shadow", goes_on.exact()))
                if not x and side not in ends
            }
            if len(ends) == 2:
                return self._apart(flipped, ends["chip"], ends["shadow"]) if flipped else carry
            carry = self.walk(eqn.params["body_jaxpr"], body_consts + carry)

    def on_scan(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        consts, carry, xs = walker.scan_operands(eqn, args)
        step = -1 if eqn.params["reverse"] else 1
        slices = []
        for i in range(eqn.params["length"])[::step]:
            outputs = self.walk(eqn.params["jaxpr"], consts + carry + [self._moved(lambda x, i=i: x[i], x) for x in xs])
            carry = outputs[: len(carry)]
            slices.append(outputs[len(carry) :])
        if not slices:
            return carry + [Value(np.zeros(var.aval.shape, var.aval.dtype)) for var in eqn.outvars[len(carry) :]]
        return carry + [self._moved(_stack, *ys) for ys in zip(*slices[::step], strict=True)]

    def _as_plain_code(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        return self.walk(self._once(("plain", eqn), lambda: retracing.as_plain_jaxpr(eqn, self._on)), args)

    on_pallas_call = on_shard_map = _as_plain_code


def _stack(*arrays: Array) -> Array:
    return (np if isinstance(arrays[0], np.ndarray) else jnp).stack(arrays)


def _touches_floats(eqn: Eqn) -> bool:
    return any(jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact) for var in eqn.outvars)
