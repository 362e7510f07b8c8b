"""How much some code uses each of a TPU's units."""

import dataclasses
import operator
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Usage:
    """Amounts that add up and scale, field by field. None depends on a fitted rate.

    To count another kind of work, add a field here: every method covers all fields. One that `Estimate` has too, under
    the same name, is reported to the user.
    """

    hbm_bytes: float = 0.0
    matmul_flops: float = 0.0
    mxu_seconds: float = 0.0  # At the peak rate. It depends on how well each dot fills the array.
    # These count elements.
    vector_ops: float = 0.0
    spared_ops: float = 0.0  # Those of `vector_ops` that take no time, since elements are packed or repeated.
    transcendentals: float = 0.0
    # These count registers.
    loads: float = 0.0
    stores: float = 0.0
    cross_lane: float = 0.0
    # The scalar unit's work, during which the others wait.
    scalar_ops: float = 0.0
    branches: float = 0.0
    copies: float = 0.0  # Those that are started.
    steps: float = 0.0  # Of a `pallas_call`'s grid.
    stretches: float = 0.0  # Of straight-line vector code, each of which must fill and drain the units.

    def combine(self, function: Callable[[float, float], float], other: "Usage") -> "Usage":
        """`function` of each field and the same field of `other`."""
        return Usage(*map(function, vars(self).values(), vars(other).values()))

    def __add__(self, other: "Usage") -> "Usage":
        return self if other is NOTHING else self.combine(operator.add, other)

    def __mul__(self, factor: float) -> "Usage":
        return Usage(*(amount * factor for amount in vars(self).values()))


NOTHING = Usage()
