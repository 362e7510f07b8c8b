"""Finds where a function loses precision in silence."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from jax.extend import core
from jax.typing import ArrayLike
from jaxtyping import PyTree

from pallas_kernels.analysis import findings, kernels, primitives, private, tracing, walker
from pallas_kernels.analysis.findings import Finding, Findings
from pallas_kernels.analysis.numerics import acceptance, audit_facts, audit_rules, audit_sizes, audit_sums
from pallas_kernels.analysis.numerics.audit_facts import Facts, either
from pallas_kernels.analysis.numerics.audit_rules import Fault
from pallas_kernels.analysis.numerics.audit_sums import Accumulator, Sums
from pallas_kernels.analysis.walker import Eqn, Jaxpr, Var


def audit(fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", **kwargs: PyTree) -> Findings:
    """Finds where `fn(*args, **kwargs)` would lose precision on a chip, without running it.

    Args:
      fn: any JAX function, with or without Pallas kernels in it. Pass a whole training step to audit its backward pass
        and its optimiser too.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s.
      on: the chip: "v5e", "v5p", "v6e", "7x" or "h100".
      **kwargs: its keyword arguments.

    Returns:
      Each such place, with its line and a fix. `docs/analysis.md` lists the kinds. `pk.accept` sets one aside.

    Raises:
      ValueError: if `on` is unknown.
    """
    with tracing.for_chip(on), private.with_casts_of_constants():
        traced = tracing.trace(fn, *args, **kwargs)
        jaxpr = private.expanded(traced.jaxpr)
    arguments = list(map(_argument, itertools.count(), walker.inputs(jaxpr), traced.arrays))
    auditor = _Auditor(on)
    for var, facts in zip(walker.body_of(jaxpr).outvars, auditor.walk(jaxpr, arguments), strict=True):
        auditor.report(audit_rules.of_output(var, facts, walker.inputs(jaxpr)))
    return Findings(on, findings.distinct(auditor.found), accepted=findings.distinct(auditor.accepted))


def _argument(position: int, var: Var, value: tracing.Argument) -> Facts:
    sums = Sums(state=frozenset({position})) if primitives.is_narrow(var) else Sums()
    return Facts(sums=sums, size=audit_sizes.of_array(value, is_constant=False))


class _Auditor(walker.Walker[Facts]):
    def __init__(self, on: str) -> None:
        self.on = on
        self.found: list[Finding] = []
        self.accepted: list[Finding] = []
        self._chain_bits = (1 << n for n in itertools.count())

    def report(self, faults: Iterable[Fault]) -> None:
        """One that is accepted either where it arises or where it matters is set aside."""
        for kind, message, fix, at in faults:
            is_accepted = acceptance.is_accepted(kind, (*self.path, *at))
            (self.accepted if is_accepted else self.found).append(findings.at(at, kind, message, fix))

    def constant(self, value: ArrayLike) -> Facts:
        return audit_facts.of_constant(value)

    def primitive(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        if not primitives.is_gpu_kernel(eqn):
            for inner in walker.nested(eqn):  # Nothing is known of what an unfamiliar container passes in.
                self.walk(inner, _inputs(inner))
        results = [audit_facts.of_result(self.path, args, out, self._chain_bits) for out in eqn.outvars]
        self.report(audit_rules.of_equation(self.path, args, results, self.on))
        return results

    def _check_accumulator(self, what: str, var: Var, accumulator: Accumulator, new_value: Sums) -> None:
        self.report(audit_rules.of_accumulator(what, var, accumulator, new_value))

    # Loops, branches and kernels.

    def _loop(
        self, body: Jaxpr, consts: list[Facts], carry: list[Facts], xs: list[Facts], repeats: bool = True
    ) -> list[Facts]:
        """The facts of the final carry, and then those of the stacked outputs."""
        carry_vars = walker.inputs(body)[len(consts) : len(consts) + len(carry)]
        for _ in range(2):  # The second walk sees what the first put into the carry.
            tracked = [_as_accumulator(var, facts) for var, facts in zip(carry_vars, carry, strict=True)]
            for position in _counters(body, carry_vars):
                counter = tracked[position]
                counter.sums = dataclasses.replace(counter.sums, counts_for=frozenset(carry_vars))
            outputs = self.walk(body, consts + tracked + xs)
            new_carry = outputs[: len(carry)]
            for var, new_value in zip(carry_vars, new_carry, strict=True) if repeats else ():
                self._check_accumulator("a loop's carry", var, accumulator=var, new_value=new_value.sums)
            carry = [either(old, new) for old, new in zip(carry, new_carry, strict=True)]
        return carry + outputs[len(carry) :]

    def on_scan(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        consts, carry, xs = walker.scan_operands(eqn, args)
        return self._loop(eqn.params["jaxpr"], consts, carry, xs, repeats=eqn.params["length"] > 1)

    def on_while(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        cond_consts, body_consts, carry = walker.while_operands(eqn, args)
        self.walk(eqn.params["cond_jaxpr"], cond_consts + carry)
        return self._loop(eqn.params["body_jaxpr"], body_consts, carry, xs=[])

    def on_cond(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        _which, *operands = args
        outputs_of_branches = [self.walk(branch, operands) for branch in walker.branches(eqn, self.on)]
        return [either(*options) for options in zip(*outputs_of_branches, strict=True)]

    def on_shard_map(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        return self.walk(eqn.params["jaxpr"], args)

    def on_run_scoped(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        body = eqn.params["jaxpr"]
        return self.walk(body, _inputs(body, first=args))

    def on_pallas_call(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        """The kernel takes a ref for each operand but the grid's bounds, then one for each output, then its scratch."""
        body = eqn.params["jaxpr"]
        # A write changes an operand that is a ref, but only the kernel's copy of an array.
        given = [
            x if kernels.is_ref(var.aval) else dataclasses.replace(x) for var, x in zip(eqn.invars, args, strict=True)
        ]
        operands = given[eqn.params["grid_mapping"].num_dynamic_grid_bounds :]
        refs = _inputs(body, first=operands)
        self.walk(body, refs)
        sums = audit_sums.computed_from(*(x.sums for x in args))  # Any output may depend on any operand.
        return [dataclasses.replace(x, sums=sums) for x in refs[len(operands) : len(operands) + len(eqn.outvars)]]

    # Refs.

    def on_get(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        return [_contents(ref=args[0])]

    def on_swap(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        ref, value, *_indices = args
        old_contents = _contents(ref)
        self._check_accumulator("a buffer", eqn.invars[0], accumulator=ref, new_value=value.sums)
        _write(ref, value)
        return [old_contents]

    def on_dma_start(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        copy = kernels.copy_of(eqn, args)
        _write(copy.target.ref, copy.source.ref)
        return []

    def on_new_ref(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        return [dataclasses.replace(args[0])]

    on_freeze = on_get

    def on_addupdate(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        ref = args[0]
        self._check_accumulator("a buffer", eqn.invars[0], accumulator=ref, new_value=Sums(adds_to={ref: self.path}))
        return []


def _inputs(jaxpr: Jaxpr, first: Sequence[Facts] = ()) -> list[Facts]:
    """Facts for all of the jaxpr's inputs. Nothing is known of those after `first`."""
    return [*first, *(Facts() for _ in walker.inputs(jaxpr)[len(first) :])]


def _counters(body: Jaxpr, carry: Sequence[Var]) -> list[int]:
    """The positions in a loop's carry of the integers to which each iteration adds a constant."""
    open_body = walker.body_of(body)
    steps = {
        (eqn.invars[0], eqn.outvars[0])
        for eqn in open_body.eqns
        if eqn.primitive.name == "add" and [isinstance(x, core.Literal) for x in eqn.invars] == [False, True]
    }
    pairs = enumerate(zip(carry, open_body.outvars, strict=False))
    return [i for i, (old, new) in pairs if not isinstance(new, core.Literal) and (old, new) in steps]


def _as_accumulator(carry: Var, facts: Facts) -> Facts:
    """The facts of a loop's carry as an iteration begins."""
    return dataclasses.replace(facts, is_literal=False, sums=audit_sums.as_accumulator(carry, facts.sums))


def _write(ref: Facts, value: Facts) -> None:
    """Changes a ref's facts. The write may cover only part of it."""
    both = either(ref, value)
    ref.format = both.format
    ref.rounded_at = both.rounded_at
    ref.exponent_rounded_at = both.exponent_rounded_at
    ref.size = both.size._replace(constants=frozenset())
    ref.sums = Sums(chains_read=both.sums.chains_read)


def _contents(ref: Facts) -> Facts:
    """The facts of a value that is read from a ref."""
    return Facts(
        format=ref.format,
        rounded_at=ref.rounded_at,
        exponent_rounded_at=ref.exponent_rounded_at,
        sums=audit_sums.as_accumulator(ref, Sums(chains_read=ref.sums.chains_read)),
        size=ref.size,
    )
