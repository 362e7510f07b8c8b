"""Finds where a function loses precision in silence."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import PyTree

from pallas_kernels.analysis import dots, findings, kernels, primitives, private, tracing, walker
from pallas_kernels.analysis.findings import Finding, Findings
from pallas_kernels.analysis.numerics import audit_facts
from pallas_kernels.analysis.numerics.audit_facts import Accumulator, Facts, either, is_narrow
from pallas_kernels.analysis.walker import Eqn, EqnPath, Jaxpr, Var


def audit(fn: Callable[..., PyTree], *args: PyTree, on: str = "v6e", **kwargs: PyTree) -> Findings:
    """Finds where `fn(*args, **kwargs)` would lose precision on a chip, without running it.

    Args:
      fn: any JAX function, with or without Pallas kernels in it. To audit a backward pass, pass `jax.grad(fn)`.
      *args: its arguments. Arrays may be `ShapeDtypeStruct`s.
      on: the chip: "v5e", "v5p", "v6e", "7x" or "h100".
      **kwargs: its keyword arguments.

    Returns:
      Each such place, with its line and a fix. The kinds are "rounded-dot", "narrow-sum", "rounded-logits" and
      "unseen".

    Raises:
      ValueError: if `on` is unknown.
    """
    with tracing.for_chip(on):
        jaxpr = private.expanded(tracing.trace(fn, *args, **kwargs).jaxpr)
    auditor = _Auditor(on)
    auditor.walk(jaxpr, _inputs(jaxpr))
    return Findings(on, findings.distinct(auditor.found))


class _Auditor(walker.Walker[Facts]):
    def __init__(self, on: str) -> None:
        self.on = on
        self.found: list[Finding] = []

    def _report(self, kind: str, message: str, fix: str, at: EqnPath | None = None) -> None:
        self.found.append(findings.at(at or self.path, kind, message, fix))

    def constant(self, value: ArrayLike) -> Facts:
        return audit_facts.of_constant(value)

    def primitive(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        name = eqn.primitive.name
        if primitives.is_gpu_kernel(eqn):
            self._report("unseen", "A Mosaic GPU kernel is not audited.", "Check it in `testing.gpu_interpreter()`.")
            return [Facts() for _ in eqn.outvars]
        if primitives.is_foreign(name):
            self._report("unseen", f"`{name}` runs code that is not in the trace.", "Check that code separately.")
        for inner in walker.nested(eqn):  # Nothing is known of what an unfamiliar container passes in.
            self.walk(inner, _inputs(inner))
        if name in primitives.DOTS:
            self._check_dot_accumulation(eqn)
            self._check_dot_operands(eqn, args)
        if _is_sum(eqn):
            self._check_sum(eqn)
            self._check_softmax(terms=args[0])
        return [audit_facts.of_result(self.path, args, out) for out in eqn.outvars]

    # The checks.

    def _check_dot_accumulation(self, eqn: Eqn) -> None:
        dtype = getattr(eqn.params["precision"], "accumulation_type", None)
        if dtype is not None and jnp.dtype(dtype).itemsize <= 2:
            message = f"This dot's algorithm accumulates in {jnp.dtype(dtype)}."
            self._report("narrow-sum", message, "Choose one that ends in F32.")

    def _check_dot_operands(self, eqn: Eqn, args: list[Facts]) -> None:
        method = dots.method(eqn, self.on)
        if method is None or method.is_requested:
            return
        operands = dots.operands(eqn)
        formats = [audit_facts.exact_format(var, facts) for var, facts in zip(operands, args, strict=False)]
        if all(x.fits_in(method.format) for x in formats):
            return
        types = " and ".join(var.aval.str_short(short_dtypes=True) for var in operands)
        target = "TF32" if self.on == "h100" else "bfloat16"
        fix = 'Pass precision="highest"; or, if the rounding is meant, cast the operands to bfloat16 yourself.'
        self._report("rounded-dot", f"{self.on} rounds the operands of this product, {types}, to {target}.", fix)

    def _check_sum(self, eqn: Eqn) -> None:
        name = eqn.primitive.name
        operand = eqn.invars[0]
        # These round each result once, as any addition does.
        adds_only_pairs = name in ("reduce", "reduce_sum") and operand.aval.size <= 2 * eqn.outvars[0].aval.size
        if not is_narrow(operand) or adds_only_pairs or eqn.params.get("unique_indices"):
            return
        is_in_backward_pass = any("transpose" in str(x.source_info.name_stack) for x in self.path)
        if is_in_backward_pass:
            fix = "It is the gradient of indexing or broadcasting here: cast that operand to float32 first."
        else:
            fix = "Cast to float32 before the sum, and back after it."
        self._report("narrow-sum", f"`{name}` accumulates in {operand.aval.dtype}.", fix)

    def _check_softmax(self, terms: Facts) -> None:
        """A sum of exps is taken for a softmax's denominator."""
        if terms.exponent_rounded_at:
            message = "These values are rounded to 16 bits, and then used as the logits of a softmax."
            fix = "Keep them float32: give their matmul preferred_element_type=jnp.float32, and do not cast them down."
            self._report("rounded-logits", message, fix, at=terms.exponent_rounded_at)

    def _check_accumulator(self, what: str, var: Var, accumulator: Accumulator, new_value: Facts) -> None:
        if is_narrow(var) and accumulator in new_value.adds_to:
            message = f"This adds to {what} held in {var.aval.dtype}, so every step rounds the total."
            fix = "Accumulate in float32, and cast once at the end."
            self._report("narrow-sum", message, fix, at=new_value.adds_to[accumulator])

    # Loops, branches and kernels.

    def _loop(self, body: Jaxpr, consts: list[Facts], carry: list[Facts], xs: list[Facts]) -> list[Facts]:
        """The facts of the final carry, and then those of the stacked outputs."""
        carry_vars = walker.inputs(body)[len(consts) : len(consts) + len(carry)]
        for _ in range(2):  # The second walk sees what the first put into the carry.
            tracked = [_as_accumulator(var, facts) for var, facts in zip(carry_vars, carry, strict=True)]
            outputs = self.walk(body, consts + tracked + xs)
            new_carry = outputs[: len(carry)]
            for var, new_value in zip(carry_vars, new_carry, strict=True):
                self._check_accumulator("a loop's carry", var, accumulator=var, new_value=new_value)
            carry = [either(old, new) for old, new in zip(carry, new_carry, strict=True)]
        return carry + outputs[len(carry) :]

    def on_scan(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        consts, carry, xs = walker.scan_operands(eqn, args)
        return self._loop(eqn.params["jaxpr"], consts, carry, xs)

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
        return refs[len(operands) : len(operands) + len(eqn.outvars)]

    # Refs.

    def on_get(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        return [_contents(ref=args[0])]

    def on_swap(self, eqn: Eqn, args: list[Facts]) -> Sequence[Facts]:
        ref, value, *_indices = args
        old_contents = _contents(ref)
        self._check_accumulator("a buffer", eqn.invars[0], accumulator=ref, new_value=value)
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
        self._check_accumulator("a buffer", eqn.invars[0], accumulator=ref, new_value=Facts(adds_to={ref: self.path}))
        return []


def _inputs(jaxpr: Jaxpr, first: Sequence[Facts] = ()) -> list[Facts]:
    """Facts for all of the jaxpr's inputs. Nothing is known of those after `first`."""
    return [*first, *(Facts() for _ in walker.inputs(jaxpr)[len(first) :])]


def _is_sum(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "reduce":
        return any(inner.primitive.name == "add" for inner in walker.equations(eqn.params["jaxpr"]))
    return name in primitives.SUMS or name in primitives.COLLECTIVE_SUMS


def _as_accumulator(carry: Var, facts: Facts) -> Facts:
    """The facts of a loop's carry as an iteration begins."""
    itself = frozenset({carry})
    return either(facts, Facts(format=facts.format, depends_on=itself, carries=itself))


def _write(ref: Facts, value: Facts) -> None:
    """Changes a ref's facts. The write may cover only part of it."""
    both = either(ref, value)
    ref.format = both.format
    ref.rounded_at = both.rounded_at
    ref.exponent_rounded_at = both.exponent_rounded_at


def _contents(ref: Facts) -> Facts:
    """The facts of a value that is read from a ref."""
    itself = frozenset({ref})
    return Facts(
        format=ref.format,
        rounded_at=ref.rounded_at,
        exponent_rounded_at=ref.exponent_rounded_at,
        depends_on=itself,
        carries=itself,
    )
