"""Chooses what runs a call. This is settled once, before any `custom_vjp`, and passed on as a static value."""

import dataclasses
from typing import Literal, get_args

from pallas_kernels import chips

Implementation = Literal["auto", "tpu", "interpret", "xla"]
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation other than "auto", and the chip whose tiles and arithmetic it is built for."""

    implementation: Implementation
    chip: chips.Chip


def resolve(implementation: Implementation) -> Backend:
    """Without a TPU, real or abstract, kernels are built as for v6e."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation: expected one of {list(IMPLEMENTATIONS)}, got {implementation!r}")
    tpu = chips.current()
    if implementation == "auto":
        implementation = "tpu" if tpu else "xla"
    if implementation == "tpu" and chips.emulated():
        implementation = "interpret"
    return Backend(implementation, tpu or chips.TPUS["v6e"])
