"""What a benchmark is made of."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from pallas_kernels.core.spec import KernelSpec
from pallas_kernels.core.types import Keywords, Shape


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to compute a case.

    Attributes:
      variants: functions of the inputs, by the name of their tiles. The fastest counts.
      prepare: puts the inputs into the contender's own layout, free of charge.
      platforms: where it can be timed.
      is_ours: False for a peer.
    """

    name: str
    variants: Mapping[str, Callable[..., Any]]
    prepare: Callable[[Keywords], Keywords] = dict
    platforms: tuple[str, ...] = ("cpu", "gpu", "tpu")
    is_ours: bool = False


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem and its contenders, ours first.

    A real-size case is modelled for every TPU, and timed if an accelerator is present. A `cpu_sized` one is only timed,
    on a CPU.
    """

    spec: KernelSpec
    shape: Shape
    dtype: str
    contenders: tuple[Contender, ...]
    note: str = ""
    edit: Callable[[Keywords], Keywords] = dict
    cpu_sized: bool = False

    @property
    def title(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype} {self.note}".strip()


def ours(spec: KernelSpec, name: str = "ours", **options: Any) -> Contender:
    return Contender(name, {"default": functools.partial(spec.function, **options)}, is_ours=True)


def peer(name: str, function: Callable[..., Any]) -> Contender:
    return Contender(name, {"": function})
