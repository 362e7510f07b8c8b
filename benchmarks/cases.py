"""What a benchmark is made of."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from pallas_kernels.core.chips import Chip
from pallas_kernels.core.spec import KernelSpec
from pallas_kernels.core.types import Keywords, Shape

Variants = Mapping[str, Callable[..., Any]]
PASSES = ("forward", "training")  # Training is the forward pass and the gradients of the op's `trained` arguments.


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to compute a case.

    Attributes:
      variants: functions of the inputs, by the name of their tiles; or what gives those for a chip. The fastest counts.
      prepare: puts the inputs into the contender's own layout, free of charge.
      platforms: where it can be timed.
      is_ours: False for a peer.
    """

    name: str
    variants: Variants | Callable[[Chip], Variants]
    prepare: Callable[[Keywords], Keywords] = dict
    platforms: tuple[str, ...] = ("cpu", "gpu", "tpu")
    is_ours: bool = False

    def variants_for(self, chip: Chip) -> Variants:
        return self.variants(chip) if callable(self.variants) else self.variants


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem and its contenders, ours first.

    A real-size case is modelled for every TPU, and timed if an accelerator is present. A `cpu_sized` one is only timed,
    on a CPU. Training differentiates the op's `trained` arguments, except any that are `frozen`.
    """

    spec: KernelSpec
    shape: Shape
    dtype: str
    contenders: tuple[Contender, ...]
    note: str = ""
    edit: Callable[[Keywords], Keywords] = dict
    cpu_sized: bool = False
    frozen: tuple[str, ...] = ()
    passes: tuple[str, ...] = PASSES

    @property
    def title(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype} {self.note}".strip()


def ours(spec: KernelSpec, name: str = "ours", **options: Any) -> Contender:
    return Contender(name, {"default": functools.partial(spec.function, **options)}, is_ours=True)


def peer(name: str, function: Callable[..., Any]) -> Contender:
    return Contender(name, {"": function})


def label(tiles: object) -> str:
    """A short name for a tuple of tile sizes. None stands for the library's own choice."""
    return "x".join(str(int(size)) for size in jax.tree.leaves(tiles)) or "default"
