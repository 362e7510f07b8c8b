"""Real TPU timings, from the tuning caches of an installed tokamax (openxla/tokamax, Apache-2.0).

An entry of a cache holds the arguments of one call, the tiles that won, and that call's time on the device. This file
reads the entries, splits and samples them, and rebuilds each call from tokamax's own code.
"""

import hashlib
import importlib
import importlib.resources
import json
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from pallas_kernels.core import chips

Half = Literal["fit", "held out"]

_FOLDERS = {"v5e": "tpu_v5_lite", "v5p": "tpu_v5", "v6e": "tpu_v6_lite", "7x": "tpu7x"}
_ROWS = r'"dot_dimension_numbers":\[\[\[1\]'  # The forward product, and the gradient of its left operand.
_WEIGHTS = r'"dot_dimension_numbers":\[\[\[0\]'  # The gradient of the weights.
_QUANTIZED = '"qtype"'
_LOSS = "linear_softmax_cross_entropy_loss"


class Source(NamedTuple):
    """Where the timings of one kernel are.

    Attributes:
      module: the module of tokamax's op, below `tokamax._src.ops`.
      op: its class. The cache's file has the same name in snake case.
      has: a pattern that the entry's arguments must match.
      lacks: one that they must not match.
    """

    module: str
    op: str
    has: str = ""
    lacks: str = "$^"


_GMM = "ragged_dot.pallas_mosaic_tpu", "PallasMosaicTpuRaggedDot"
_GMM_V2 = "ragged_dot.pallas_mosaic_tpu_v2", "PallasMosaicTpuV2RaggedDot"
SOURCES = {
    "gmm": Source(*_GMM, has=_ROWS, lacks=_QUANTIZED),
    "tgmm": Source(*_GMM, has=_WEIGHTS, lacks=_QUANTIZED),
    "gmm, quantised": Source(*_GMM, has=_QUANTIZED),
    "gmm_v2": Source(*_GMM_V2, has=_ROWS, lacks=_QUANTIZED),
    "tgmm_v2": Source(*_GMM_V2, has=_WEIGHTS, lacks=_QUANTIZED),
    "gmm_v2, quantised": Source(*_GMM_V2, has=_QUANTIZED),
    "flash attention": Source("attention.pallas_mosaic_tpu", "PallasMosaicTpuFlashAttention"),
    "flash attention, backward": Source("attention.pallas_mosaic_tpu_vjp", "PallasMosaicTpuFlashAttentionVjp"),
    "splash": Source("splash_attention.pallas_mosaic_tpu", "PallasMosaicTpuSplashAttention"),
    "splash, backward": Source("splash_attention.pallas_mosaic_tpu_vjp", "PallasMosaicTpuSplashAttentionVjp"),
    "cross-entropy": Source(f"{_LOSS}.pallas_mosaic_tpu", "PallasMosaicTpuLinearSoftmaxCrossEntropyLoss"),
    "cross-entropy, backward": Source(f"{_LOSS}.pallas_mosaic_tpu", "PallasMosaicTpuLinearSoftmaxCrossEntropyLossVjp"),
    "XLA ragged_dot": Source("ragged_dot.base", "RaggedDot", lacks=_QUANTIZED),
    "XLA attention": Source("attention.base", "DotProductAttention"),
    "XLA attention, backward": Source("attention.base", "DotProductAttentionVjp"),
    "XLA chunked attention": Source("attention.xla_chunked", "XlaChunkedDotProductAttention"),
    "XLA cross-entropy": Source(f"{_LOSS}.base", "LinearSoftmaxCrossEntropyLoss"),
    "XLA cross-entropy, backward": Source(f"{_LOSS}.base", "LinearSoftmaxCrossEntropyLossVjp"),
    "XLA chunked cross-entropy": Source(f"{_LOSS}.chunked_xla", "ChunkedXlaLinearSoftmaxCrossEntropyLoss"),
    "XLA chunked cross-entropy, backward": Source(f"{_LOSS}.chunked_xla", "ChunkedXlaLinearSoftmaxCrossEntropyLossVjp"),
    "XLA gated linear unit": Source("gated_linear_unit.base", "GatedLinearUnit"),
    "XLA normalization": Source("normalization.base", "Normalization"),
    "XLA normalization, backward": Source("normalization.base", "NormalizationVjp"),
}


def is_xla(kernel: str) -> bool:
    """Whether a key of `SOURCES` is a baseline with no Pallas kernel in it."""
    return kernel.startswith("XLA")


class Timing(NamedTuple):
    """One entry of a cache.

    Attributes:
      kernel: its key in `SOURCES`.
      on: the chip.
      arguments: the call, as JSON.
      tiles: the op's configuration, as JSON.
      seconds: the median of the times that the profiler measured on the device.
    """

    kernel: str
    on: str
    arguments: str
    tiles: str
    seconds: float

    @property
    def sizes(self) -> str:
        """The distinct sizes of the call's arrays. Calls that share them are near duplicates."""
        shapes = re.findall(r'"\w+\[([\d,]+)\]"', self.arguments)
        return str(sorted({int(size) for shape in shapes for size in shape.split(",")} - {1}))


def _hash(text: str) -> int:
    """The same on every machine, as Python's own is not."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def timings(kernel: str, on: str) -> Iterator[Timing]:
    """Every timing of a kernel on a chip."""
    source = SOURCES[kernel]
    name = re.sub(r"(?<!^)([A-Z])", r"_\1", source.op).lower()
    path = importlib.resources.files("tokamax") / "data" / "autotuning" / _FOLDERS[on] / f"{name}.json"
    cache = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    for arguments, tunings in cache.items():
        if re.search(source.has, arguments) and not re.search(source.lacks, arguments):
            for tiles, tuning in tunings.items():
                yield Timing(kernel, on, arguments, tiles, statistics.median(tuning["evaluation_times_ms"]) / 1e3)


def sample(kernel: str, on: str, half: Half, size: int) -> list[Timing]:
    """Up to `size` timings of one half, in a fixed random order. A larger sample contains a smaller one.

    The halves take turns at a kernel's shapes, so calls that differ only in dtype, options or chip stay together.
    """
    shapes = sorted({timing.sizes for chip in chips.TPUS for timing in timings(kernel, chip)}, key=_hash)
    own_shapes = set(shapes[::2] if half == "fit" else shapes[1::2])
    chosen = [timing for timing in timings(kernel, on) if timing.sizes in own_shapes]
    return sorted(chosen, key=lambda timing: _hash(timing.arguments + timing.tiles))[:size]


def rebuilt(timing: Timing) -> tuple[Callable[..., PyTree], list[PyTree]]:
    """The function that was timed, and its arguments. Of these only the group sizes have values."""
    from tokamax._src import benchmarking, pydantic
    from tokamax._src.ops import op as op_lib

    source = SOURCES[timing.kernel]
    op = getattr(importlib.import_module(f"tokamax._src.ops.{source.module}"), source.op)(bypass_device_check=True)
    arguments = op_lib._get_arg_spec_adapter(op).validate_python(json.loads(timing.arguments))
    op = op.replace(config=pydantic.get_adapter(op.config_cls).validate_python(json.loads(timing.tiles)))
    if hasattr(op, "num_actual_groups"):  # The backward pass sets this for the gradient of the weights.
        op = op.replace(num_actual_groups=arguments["group_sizes"].value.size)
    with chips.targeting(timing.on):
        call = op.bind(**arguments)
        function, arrays = benchmarking.standardize_function(op, *call.args, kwargs=call.kwargs, seed=None)
    return function, [[x if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]]
