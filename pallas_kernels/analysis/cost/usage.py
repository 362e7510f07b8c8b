"""How much some code uses each of a TPU's units."""

import dataclasses
import operator
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

Amount = float | np.ndarray  # The same in every grid step, or an array with one element per step.


@dataclasses.dataclass(frozen=True, eq=True)
class Usage:
    """Amounts that add up and scale, field by field.

    To count another kind of work, add a field here: every method covers all fields. One that `Estimate` has too, under
    the same name, is reported to the user.
    """

    hbm_bytes: Amount = 0.0
    matmul_flops: Amount = 0.0
    vector_ops: Amount = 0.0
    transcendentals: Amount = 0.0
    scalar_ops: float = 0.0
    branches: float = 0.0
    copies: float = 0.0
    steps: float = 0.0
    blocks: float = 0.0
    mxu_seconds: Amount = 0.0  # Not in proportion to the FLOPs: it depends on how well each dot fills the array.
    compute_seconds: Amount = 0.0  # Of the arithmetic units together, which overlap. See `units.as_straight_line`.

    def map(self, function: Callable[[Amount], Amount]) -> "Usage":
        """`function` of each field."""
        return Usage(*map(function, vars(self).values()))

    def combine(self, function: Callable[[Amount, Amount], Amount], other: "Usage") -> "Usage":
        """`function` of each field and the same field of `other`."""
        return Usage(*map(function, vars(self).values(), vars(other).values()))

    def __add__(self, other: "Usage") -> "Usage":
        return self if other is NOTHING else self.combine(operator.add, other)

    def __mul__(self, factor: Amount) -> "Usage":
        return self.map(lambda amount: amount * factor)

    def differs_from(self, other: "Usage") -> bool:
        """Whether any field does, in any step."""
        return any(np.any(differs) for differs in vars(self.combine(operator.ne, other)).values())

    def total(self, steps: Int[np.ndarray, " steps"]) -> "Usage":
        """The sum over some grid steps."""
        return self.map(lambda amount: float(in_steps(amount, steps).sum()))


NOTHING = Usage()


def in_steps(amount: Amount, steps: Int[np.ndarray, " steps"]) -> np.ndarray:
    """The amount in each of some grid steps."""
    if isinstance(amount, np.ndarray) and amount.size > 1:
        return amount[steps]
    return np.broadcast_to(amount, steps.shape)
