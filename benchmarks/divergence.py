"""The divergences beside optax."""

import itertools
from collections.abc import Iterator

from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.ops.registry import KERNELS

from . import peers
from .cases import Case, ours, peer
from .models import Model

OPS = ("kl_div", "kl_div_with_logits", "jsd")


def plain(inputs: Keywords) -> Keywords:
    """Temperature 1, the default."""
    return {name: x for name, x in inputs.items() if name != "temperature"}


def case(name: str, shape: Shape, dtype: str, note: str = "", cpu_sized: bool = False) -> Case:
    spec = KERNELS[name]
    contenders = ours(spec), peer("optax", getattr(peers, f"optax_{name}"))
    return Case(spec, shape, dtype, contenders, note, plain, cpu_sized)


def for_model(model: Model) -> Iterator[Case]:
    for name, dtype in itertools.product(OPS, ("bfloat16", "float32")):
        yield case(name, (model.tokens, model.vocabulary), dtype, model.name)


def other_cases() -> Iterator[Case]:
    for name in OPS:
        yield case(name, (1024, 4096), "bfloat16", "short rows")
        yield case(name, (4096, 50257), "bfloat16", "GPT-2")
        for shape in ((1024, 4096), (512, 32000)):
            yield case(name, shape, "float32", cpu_sized=True)
        interpreter = ours(KERNELS[name], "interpreter", implementation="interpret")
        for rows in (128, 1280):
            yield Case(KERNELS[name], (rows, 32000), "float32", (interpreter,), edit=plain, cpu_sized=True)
