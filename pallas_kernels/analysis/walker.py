"""One walk over a jaxpr and all that is nested in it. A subclass of `Walker` says what its values are."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
from jax.extend import core
from jax.typing import ArrayLike

from pallas_kernels.analysis import kernels

Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr  # Newer versions of JAX have one class for both.

# JAX's own annotations give a variable's type neither shape nor dtype, so these are names only.
OpenJaxpr = Any  # A `Jaxpr` without the values of its constants.
Eqn = Any  # A `JaxprEqn`.
Var = Any  # An equation's operand or result: a `Var` or a `Literal`.
Aval = Any  # The type of a `Var`: a `ShapedArray`, a ref's type or a token's.
BlockMapping = Any  # A `pl.BlockSpec` once it is traced, as found in a `pallas_call`'s `grid_mapping`.

EqnPath = tuple[Eqn, ...]  # An equation, after those that enclose it.
V = TypeVar("V")

# Primitives that only call the jaxpr in the named parameter.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


class Walker(Generic[V]):
    """Evaluates a jaxpr on values of type V.

    An equation goes to the method `on_<primitive>` if there is one. If it merely calls another jaxpr, that is walked.
    Any other goes to `primitive`. These methods take the equation and its operands' values, and return its results'.

    Attributes:
      path: the equation being visited, after those that enclose it.
      forgets_dead_values: whether a value is dropped after its last use, as real arrays should be.
    """

    path: EqnPath = ()
    forgets_dead_values = False

    def constant(self, value: ArrayLike) -> V:
        """The value of a literal, or of an array that the jaxpr closes over."""
        raise NotImplementedError

    def primitive(self, eqn: Eqn, args: list[V]) -> Sequence[V]:
        """The results of an equation that has no method of its own."""
        raise NotImplementedError

    def walk(self, jaxpr: Jaxpr, args: Sequence[V]) -> list[V]:
        """The values of the jaxpr's outputs, given those of its `inputs`."""
        body = body_of(jaxpr)
        values = dict(zip(inputs(jaxpr), args, strict=True))
        values.update(zip(body.constvars, map(self.constant, consts_of(jaxpr)), strict=False))

        def read(var: Var) -> V:
            return self.constant(var.val) if isinstance(var, core.Literal) else values[var]

        enclosing = self.path
        dying = _dying(body) if self.forgets_dead_values else {}
        for position, eqn in enumerate(map(kernels.in_one_form, body.eqns)):
            self.path = (*enclosing, eqn)
            results = self._dispatch(eqn, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
            for var in dying.get(position, ()):
                del values[var]
        self.path = enclosing
        return [read(var) for var in body.outvars]

    def _dispatch(self, eqn: Eqn, args: list[V]) -> Sequence[V]:
        name = eqn.primitive.name
        if method := getattr(self, f"on_{name}", None):
            return method(eqn, args)
        if (inner := called(eqn)) is not None:
            return self.walk(inner, args)
        return self.primitive(eqn, args)


def _dying(body: OpenJaxpr) -> dict[int, list[Var]]:
    """The variables that each equation is the last to read."""
    last_read = {var: i for i, eqn in enumerate(body.eqns) for var in eqn.invars if not isinstance(var, core.Literal)}
    kept = {var for var in body.outvars if not isinstance(var, core.Literal)}
    dying = collections.defaultdict(list)
    for var in last_read.keys() - kept:
        dying[last_read[var]].append(var)
    return dying


# Whole jaxprs.


def body_of(jaxpr: Jaxpr) -> OpenJaxpr:
    """The variables and equations of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Jaxpr) -> Sequence[jax.Array]:
    """The arrays that a jaxpr closes over. An open one has none."""
    return getattr(jaxpr, "consts", ())


def inputs(jaxpr: Jaxpr) -> list[Var]:
    """The variables that a caller supplies. An open jaxpr's constants are among them."""
    body = body_of(jaxpr)
    return [*body.constvars, *body.invars][len(consts_of(jaxpr)) :]


def equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Every equation, however deeply nested."""
    for eqn in body_of(jaxpr).eqns:
        yield eqn
        yield from equations_inside(eqn)


def rewrite(jaxpr: Jaxpr, change: Callable[[Eqn], Eqn]) -> Jaxpr:
    """`jaxpr` with every equation, however deeply nested, replaced by one of the same shapes and dtypes.

    The new one may have more effects, and results of its own, which then take the place of the old ones.
    """
    results: dict[Var, Var] = {}

    def renamed(variables: Sequence[Var]) -> list[Var]:
        return [var if isinstance(var, core.Literal) else results.get(var, var) for var in variables]

    def rewrite_param(param: object) -> object:
        if isinstance(param, Jaxpr):
            return rewrite(param, change)
        if isinstance(param, tuple) and any(isinstance(x, Jaxpr) for x in param):  # A `cond`'s branches, say.
            return jax.tree.map(rewrite_param, param)
        return param

    def rewrite_equation(eqn: Eqn) -> Eqn:
        params = {name: rewrite_param(param) for name, param in eqn.params.items()}
        new = eqn.replace(params=params, invars=renamed(eqn.invars))
        new = change(new.replace(effects=eqn.effects | _added_effects(nested(eqn), nested(new))))
        results.update(zip(eqn.outvars, new.outvars, strict=True))
        return new

    body = body_of(jaxpr)
    eqns = [rewrite_equation(eqn) for eqn in body.eqns]
    new_body = body.replace(
        eqns=eqns, outvars=renamed(body.outvars), effects=body.effects | _added_effects(body.eqns, eqns)
    )
    return new_body if body is jaxpr else jaxpr.replace(jaxpr=new_body)


def _added_effects(before: Sequence[Eqn | Jaxpr], after: Sequence[Eqn | Jaxpr]) -> set[core.Effect]:
    return {effect for old, new in zip(before, after, strict=True) for effect in new.effects - old.effects}


# Single equations.


def bind(eqn: Eqn, args: Sequence[ArrayLike], **changes: object) -> list[jax.Array]:
    """Applies the equation's primitive, with some parameters changed."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(out) if eqn.primitive.multiple_results else [out]


def called(eqn: Eqn) -> Jaxpr | None:
    """The jaxpr that an equation merely calls, if that is all that it does."""
    return eqn.params[_CALLS[eqn.primitive.name]] if eqn.primitive.name in _CALLS else None


def nested(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs in an equation's parameters."""
    return [x for x in jax.tree.leaves(list(eqn.params.values())) if isinstance(x, Jaxpr)]


def equations_inside(eqn: Eqn) -> Iterator[Eqn]:
    """Every equation of those jaxprs, however deeply nested."""
    for inner in nested(eqn):
        yield from equations(inner)


def branches(eqn: Eqn, on: str) -> Sequence[Jaxpr]:
    """The branches of a `cond` that the chip `on` may take. A choice by platform leaves one."""
    platforms_of_branches = eqn.params.get("branches_platforms")
    if not platforms_of_branches:
        return eqn.params["branches"]
    platform = "cuda" if on == "h100" else "tpu"
    for branch, platforms in zip(eqn.params["branches"], platforms_of_branches, strict=True):
        is_default = not platforms
        if is_default or platform in platforms:
            return [branch]
    return []


class ScanOperands(NamedTuple, Generic[V]):
    consts: list[V]
    carry: list[V]
    xs: list[V]  # The inputs that are scanned over.


def scan_operands(eqn: Eqn, args: Sequence[V]) -> ScanOperands[V]:
    """Sorts the operands of a `scan`. What is scanned over or stacked has one axis more outside the body than in it."""
    body = body_of(eqn.params["jaxpr"])
    xs = [x for x, inner in zip(eqn.invars, body.invars, strict=True) if x.aval.shape != inner.aval.shape]
    carry = [x for x, inner in zip(eqn.outvars, body.outvars, strict=True) if x.aval.shape == inner.aval.shape]
    xs_start = len(args) - len(xs)
    carry_start = xs_start - len(carry)
    return ScanOperands(list(args[:carry_start]), list(args[carry_start:xs_start]), list(args[xs_start:]))


class WhileOperands(NamedTuple, Generic[V]):
    cond_consts: list[V]
    body_consts: list[V]
    carry: list[V]


def while_operands(eqn: Eqn, args: Sequence[V]) -> WhileOperands[V]:
    """Sorts the operands of a `while`."""
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]
    return WhileOperands(list(args[:body_start]), list(args[body_start:carry_start]), list(args[carry_start:]))
