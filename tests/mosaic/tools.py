"""What the tests of Mosaic's passes share."""

import jax

from pallas_kernels.analysis import private
from pallas_kernels.analysis.compiler.mosaic import check
from pallas_kernels.core import chips


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def traced(function, *args, on):
    with chips.targeting(on), private.own_lines_in_kernels():
        return jax.make_jaxpr(function)(*args)


def verdicts(programs, on):
    """The verdicts on the kernels of each named program. They share one process, in which equal kernels run once."""
    found = dict(zip(programs, check.verdicts(list(programs.values()), on), strict=True))
    assert all(found.values()), "A program has no kernel."
    return found


def assert_compiled(found):
    failures = [f"{name}: {x.finding}" for name, kernels in found.items() for x in kernels if x.status != "compiled"]
    assert not failures, "\n".join(failures)
