"""Chooses what runs a call. This is settled once, at the edge of the op, and passed on as a static value.

Each family of ops has one table, in its `implementations.py`, from an implementation's name to the functions that
differ between implementations. No other code asks which implementation it is running under.
"""

import dataclasses
import importlib
from typing import Any, Literal, NamedTuple, get_args

import jax

from pallas_kernels.core import chips

Implementation = Literal["auto", "tpu", "interpret", "xla", "gpu"]
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)
GPU_JAX = (0, 11, 2)  # The oldest JAX that has what our GPU kernels need.

# For each kind of card, the ops whose Mosaic kernels have passed `make qualify` on it and were the faster there. Enter
# only what its report lists under `auto`.
QUALIFIED: dict[str, tuple[str, ...]] = {}


@dataclasses.dataclass(frozen=True)
class Backend:
    """What a call is built for."""

    implementation: Implementation  # Never "auto".
    chip: chips.Chip  # The TPU whose tiles are assumed: v6e, unless there is a real or abstract one.
    ulps: chips.Ulps  # The errors of the elementary functions that it will get.
    platform: str  # Of the device that will run it.


class GpuOffer(NamedTuple):
    """What an op's "gpu" implementation says of one call."""

    obstacle: str | None  # Why it cannot serve the call, if it cannot.
    trusted: bool = False  # Whether "auto" should pick it when it can.


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A function that is imported when it is first called. Mosaic GPU is slow to import, and needs a recent JAX."""

    module: str
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(*args, **kwargs)


def mosaic_offer(op: str, obstacle: str | None = None) -> GpuOffer:
    """The offer of one of our own GPU kernels. Without a card they are built as for an H100."""
    card = chips.card()
    is_hopper = card is not None and card.capability == chips.H100.capability
    if chips.platform() != "cpu" and not is_hopper:
        obstacle = f"needs a Hopper GPU, such as an H100, and this is a {card.kind if card else chips.platform()}"
    return GpuOffer(obstacle, trusted=card is not None and op in QUALIFIED.get(card.kind, ()))


def resolve(implementation: Implementation | None, offer: GpuOffer | None = None) -> Backend:
    """The back end for a user's `implementation`, where None means "auto". An op with no "gpu" makes no `offer`."""
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation: expected one of {list(IMPLEMENTATIONS)}, got {implementation!r}")
    if offer is None:
        offer = GpuOffer("has no kernel for this op")
    elif jax.__version_info__ < GPU_JAX:
        offer = GpuOffer(f"needs JAX {'.'.join(map(str, GPU_JAX))} or newer, and this is {jax.__version__}")

    tpu = chips.current()
    if implementation is None or implementation == "auto":
        implementation = _automatic(tpu, offer)
    if implementation == "gpu" and offer.obstacle:
        raise ValueError(f"implementation: 'gpu' {offer.obstacle}. Use 'auto' or 'xla'.")
    if implementation == "tpu" and tpu and not tpu.is_known:
        raise ValueError(f"implementation: 'tpu' needs a chip that JAX knows, got {tpu.device_kind!r}. Use 'xla'.")
    if implementation == "tpu" and chips.emulated():
        implementation = "interpret"
    chip = tpu or chips.TPUS["v6e"]
    return Backend(implementation, chip, chip.ulps if implementation == "tpu" else chips.ulps(), chips.platform())


def _automatic(tpu: chips.Chip | None, offer: GpuOffer) -> Implementation:
    if tpu is not None:
        return "tpu" if tpu.suits_kernels else "xla"
    return "gpu" if offer.trusted and not offer.obstacle else "xla"
