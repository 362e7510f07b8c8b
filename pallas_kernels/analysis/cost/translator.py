"""Translates a kernel's body, or an index map, into a Python function that does its scalar work.

Program ids and the tables in SMEM are known, and so are the scalars that follow from them. That settles which branches
are taken, how long loops run, and what is copied. Vectors are never computed: `blocks` prices each stretch of them
once, and the function only tells a `Recorder` which stretch it has reached. A kernel can take a million turns, and
plain Python is a hundred times as fast as a walk over the jaxpr.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.analysis import kernels, walker
from pallas_kernels.analysis.cost import blocks, scalars, source, timeline, units, views
from pallas_kernels.analysis.cost.recorder import Recorder, Table
from pallas_kernels.analysis.cost.registers import Vector
from pallas_kernels.analysis.cost.usage import Usage
from pallas_kernels.analysis.cost.views import View
from pallas_kernels.analysis.walker import Eqn, Jaxpr, Var
from pallas_kernels.core.chips import Chip


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A scalar of the kernel. It prints as its variable or its literal."""

    code: str

    def __str__(self) -> str:
        return self.code


# A `Scalar`, a `View` or a `Vector`. Which one follows from the jaxpr, where mypy cannot see it.
Value = Any

_UNKNOWN = Scalar("UNKNOWN")
_SCALAR_OP = Usage(scalar_ops=1)
_BRANCH = Usage(branches=1)


class Program(NamedTuple):
    """A translated jaxpr.

    Attributes:
      code: defines the function `step`.
      parameters: the variables that this takes, which are only those that make a difference.
      works: the events that it refers to.
      writes_tables: if not, the same arguments always lead to the same events.
      unseen: the work that could not be priced.
    """

    code: types.CodeType
    parameters: list[str]
    works: list[timeline.Work]
    writes_tables: bool
    unseen: list[str]

    def bound(self, recorder: Recorder, tables: Mapping[str, Table]) -> Callable[..., Any]:
        """The function, for one core."""
        names: dict[str, Any] = {**scalars.NAMES, **tables, "core": recorder, "works": self.works}
        names["run"] = recorder.events.append
        exec(self.code, names)
        return names["step"]


class Translator(walker.Walker[Value]):
    """Translates one jaxpr.

    Attributes:
      program_ids: the position on each axis of the grid that the kernel sees.
      grid: the size of each of those axes.
      axes_by_name: the position on each axis that has a name.
    """

    def __init__(self, chip: Chip) -> None:
        self.program_ids: Sequence[Scalar] = ()
        self.grid: Sequence[int] = ()
        self.axes_by_name: Mapping[Hashable, Scalar] = {}
        self._chip = chip
        self._source = source.Source()
        self._parameters: list[str] = []
        self._writes_tables = False
        self._unseen: list[str] = []
        self._pieces: list[blocks.Piece] = []  # Those that the function runs.
        self._block = blocks.Block()
        self._overhead = self._block.piece  # Takes the work of the region's blocks that have no vectors in them.

    def parameter(self) -> Scalar:
        """A scalar that the function will be given."""
        self._parameters.append(self._source.variable())
        return Scalar(self._parameters[-1])

    def buffer(self) -> str:
        """A name for a table that the function will be bound to."""
        return self._source.variable()

    def translate(self, jaxpr: Jaxpr, args: Sequence[Value]) -> Program:
        """The function that runs `jaxpr`, and returns its results."""
        with self._region():
            results = self.walk(jaxpr, args)
        self._source.do(f"return [{', '.join(map(_code, results))}]")
        parameters = [name for name in self._parameters if name in self._source.needed()]
        code = compile(self._source.function("step", parameters), "<kernel>", "exec")
        works = blocks.priced(self._pieces, self._chip)
        return Program(code, parameters, works, self._writes_tables, self._unseen)

    # Blocks.

    @contextlib.contextmanager
    def _region(self) -> Iterator[None]:
        """The kernel's body, a branch or a loop's body."""
        enclosing = self._overhead
        self._overhead = blocks.Block().piece
        self._run(self._overhead)
        yield
        self._end_block()
        self._overhead = enclosing

    def _run(self, piece: blocks.Piece) -> None:
        self._source.do(f"run(works[{len(self._pieces)}])")
        self._pieces.append(piece)

    def _end_block(self) -> None:
        if self._block.has_vectors:
            self._run(self._block.piece)
        else:
            self._overhead.usage += self._block.piece.usage
        self._block = blocks.Block()

    def _count(self, usage: Usage) -> None:
        self._block.piece.usage += usage

    # Arithmetic.

    def constant(self, value: ArrayLike) -> Value:
        if np.ndim(value):
            return Vector(np.shape(value), np.result_type(value))
        return Scalar(repr(np.asarray(value).item()))

    def primitive(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        is_scalar = len(eqn.outvars) == 1 and _is_scalar(eqn.outvars[0]) and all(isinstance(x, Scalar) for x in args)
        if is_scalar and (code := scalars.expression(eqn, [x.code for x in args])):
            return [self._compute(code)]
        if units.usage_of(eqn, self._chip, in_kernel=True) is None:
            self._unseen.append(f"`{name}` inside a kernel")
            for view in args:
                if isinstance(view, View):
                    self._forget(view)
        if not any(isinstance(x, Vector) for x in args) and all(map(_is_scalar, eqn.outvars)):
            self._count(_SCALAR_OP)
            return [self.opaque() for _ in eqn.outvars]
        return self._on_vectors(eqn, args)

    def _compute(self, code: str) -> Scalar:
        if self._source.is_new(code):
            self._count(_SCALAR_OP)
        return Scalar(self._source.compute(code))

    def opaque(self) -> Scalar:
        """A scalar of which nothing is known, except that it is itself."""
        return Scalar(self._source.assign(self._source.variable(), "UNKNOWN"))

    def _on_vectors(self, eqn: Eqn, args: Sequence[Value]) -> list[Value]:
        results = self._block.add(eqn, args)
        return [self.opaque() if _is_scalar(var) else x for var, x in zip(eqn.outvars, results, strict=True)]

    def on_program_id(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        return [self.program_ids[eqn.params["axis"]]]

    def on_num_programs(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        return [Scalar(str(self.grid[eqn.params["axis"]]))]

    def on_axis_index(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        return [self.axes_by_name.get(eqn.params["axis_name"]) or self.opaque()]

    # Refs.

    def on_run_scoped(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        body = eqn.params["jaxpr"]
        allocated = walker.inputs(body)[len(args) :]
        refs = [views.whole(self._source.assign(self.buffer(), "{}"), var.aval) for var in allocated]
        return self.walk(body, args + refs)

    def on_get(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        ref, *indices = args
        if not _is_scalar(eqn.outvars[0]):
            return self._on_vectors(eqn, args)
        return [self._read(_accessed(eqn, ref, indices))]

    def on_swap(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        ref, value, *indices = args
        if not isinstance(value, Scalar):
            self._forget(ref)
            return self._on_vectors(eqn, args)
        view = _accessed(eqn, ref, indices)
        old = self._read(view)
        self._write(view, value.code)
        return [old]

    def on_addupdate(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        ref, value, *indices = args
        if not isinstance(value, Scalar):
            self._forget(ref)
            return self._on_vectors(eqn, args)
        view = _accessed(eqn, ref, indices)
        self._write(view, f"{self._read(view)} + {value}")
        return []

    def _read(self, view: View) -> Scalar:
        self._count(_SCALAR_OP)
        code = f"{view.buffer}.get({self._source.compute(view.offset)}, UNKNOWN)"
        return Scalar(self._source.assign(self._source.variable(), code))

    def _write(self, view: View, value: str) -> None:
        self._writes_tables = True
        self._source.do(f"core.write({view.buffer}, {self._source.compute(view.offset)}, {value})")

    def _forget(self, view: View) -> None:
        if view.may_be_table:
            self._writes_tables = True
            self._source.do(f"{view.buffer}.clear()")

    # Copies.

    def on_dma_start(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        copy = kernels.copy_of(eqn, args)
        origin, target = _view(copy.source), _view(copy.target)
        self._count(Usage(copies=1))
        # The scheduler can put arithmetic on both sides of a start into the same cycles, so the block goes on.
        if self._block.piece.ops:
            self._run(self._block.end_piece())

        route = timeline.Route(reads_hbm=origin.space == "hbm", writes_hbm=target.space == "hbm")
        if copy.is_remote:
            self._unseen.append("a copy between devices")
        semaphore = _semaphore(copy.semaphore or copy.source_semaphore)
        size = _size(target, most_elements=min(origin.most_elements, target.most_elements))
        self._source.do(f"core.start({semaphore}, {size}, {tuple(route)}, {target.padding})")
        if copy.is_remote:
            self._forget(target)
        elif target.may_be_table:
            self._writes_tables = True
            self._source.do(
                f"core.copy_contents({origin.buffer}, {origin.positions}, {target.buffer}, {target.positions})"
            )
        return []

    def on_dma_wait(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        copy = kernels.copy_of(eqn, args)
        target = _view(copy.target)
        most_elements = min(x.most_elements for x in (target, _view(copy.source)))
        self._count(_SCALAR_OP)
        self._end_block()
        self._source.do(f"core.wait({_semaphore(copy.semaphore)}, {_size(target, most_elements)})")
        return []

    # Branches and loops.

    def on_cond(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        which, *operands = args
        branches = eqn.params["branches"]
        if source.is_constant(which.code) and which != _UNKNOWN:  # The compiler leaves only that branch.
            return self.walk(branches[min(max(source.evaluate(which.code), 0), len(branches) - 1)], operands)

        self._count(_BRANCH)
        self._end_block()
        results = self._variables(eqn.outvars)
        if_unknown = f"if {which} is UNKNOWN:"
        self._source.do(f"{if_unknown} core.begin_guess()")
        for index, branch in enumerate(branches):
            with self._source.indented(f"if {which} == {index}:"):  # True for all, if `which` is unknown.
                has_work = bool(walker.body_of(branch).eqns)
                with self._region() if has_work else contextlib.nullcontext():
                    self._set(results, self.walk(branch, operands))
            self._source.do(f"{if_unknown} core.end_branch()")
        with self._source.indented(if_unknown):
            self._source.do("core.end_guess()")
            self._set(results, [_UNKNOWN] * len(results))
        return results

    def on_scan(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        consts, carry, xs = walker.scan_operands(eqn, args)
        body = eqn.params["jaxpr"]
        length = eqn.params["length"]
        unroll = eqn.params["unroll"] or length
        slices = [_like(var) for var in walker.inputs(body)[len(args) - len(xs) :]]

        def unrolled(times: int, carry: list[Value]) -> list[Value]:
            for _ in range(times):
                carry = self.walk(body, consts + carry + slices)[: len(carry)]
            return carry

        turns = length // unroll if length > unroll else 0
        if turns:
            self._end_block()
            variables = self._variables(eqn.outvars[: len(carry)])
            self._set(variables, carry)
            first_piece = len(self._pieces)
            with self._source.indented(f"for _ in range({turns}):"), self._region():
                self._count(_BRANCH)
                self._set(variables, unrolled(unroll, variables))
            self._hoist_work(turns, first_piece)
            carry = variables
        carry = unrolled(length - turns * unroll, carry)
        return carry + [_like(var) for var in eqn.outvars[len(carry) :]]

    def _hoist_work(self, turns: int, first_piece: int) -> None:
        """If the loop just written does the same work in each turn, that is recorded once for all of them."""
        loop = self._source.statements[-1].body or []
        effects = [statement for statement in loop if statement.target is None]
        if all(statement.text.startswith("run(") for statement in effects):
            loop[:] = [statement for statement in loop if statement.target]
            self._source.statements += effects
            for piece in self._pieces[first_piece:]:
                piece.times *= turns
        else:
            loop.append(source.Statement("core.check_length()"))

    def on_while(self, eqn: Eqn, args: list[Value]) -> Sequence[Value]:
        cond_consts, body_consts, carry = walker.while_operands(eqn, args)
        variables = self._variables(eqn.outvars)

        def continues() -> str:
            self._count(_BRANCH)
            return _code(self.walk(eqn.params["cond_jaxpr"], cond_consts + variables)[0])

        self._end_block()
        self._set(variables, carry)
        with self._source.indented("while True:"):
            with self._region():
                condition = continues()
            self._source.do(f"if not {condition}: break")
            # A copy, since the condition may itself be carried.
            condition = self._source.assign(self._source.variable(), condition)
            with self._region():
                self._set(variables, self.walk(eqn.params["body_jaxpr"], body_consts + variables))
            with self._source.indented(f"if core.gives_up({condition}):"):
                self._set(variables, [_UNKNOWN] * len(variables))
                self._source.do("break")
        return variables

    def _variables(self, like: Sequence[Var]) -> list[Value]:
        """Values that a branch or a loop sets."""
        return [Scalar(self._source.variable()) if _is_scalar(var) else _like(var) for var in like]

    def _set(self, variables: Sequence[Value], values: Sequence[Value]) -> None:
        """Sets them all at once, so that a new value may be another's old one."""
        pending = []
        for variable, value in zip(variables, values, strict=True):
            if isinstance(variable, Scalar):
                pending.append((variable.code, self._source.assign(self._source.variable(), value.code)))
            elif isinstance(value, Vector) and value is not variable:
                value.leaves_block = True
        for target, code in pending:
            self._source.assign(target, code)


def _is_scalar(var: Var) -> bool:
    return not getattr(var.aval, "shape", ())


def _like(var: Var) -> Value:
    """A value of the variable's type, of which nothing is known."""
    return _UNKNOWN if _is_scalar(var) else Vector(var.aval.shape, var.aval.dtype)


def _code(value: Value) -> str:
    return value.code if isinstance(value, Scalar) else _UNKNOWN.code


def _accessed(eqn: Eqn, ref: View, indices: Sequence[Value]) -> View:
    return ref.transformed(jax.tree.unflatten(eqn.params["tree"], indices))


def _view(ref: kernels.Transformed) -> View:
    return ref.ref.transformed(ref.transforms)


def _semaphore(ref: kernels.Transformed) -> str:
    """Python for what tells a semaphore from the others."""
    view = _view(ref)
    return f"('{view.buffer[1:]}', {view.offset})"


def _size(view: View, most_elements: int) -> str:
    """Python for the bytes of a copy, and for the most that they can be."""
    bits = jax.dtypes.itemsize_bits(view.dtype)
    return f"{view.elements} * {bits} // 8, {most_elements * bits // 8}"
