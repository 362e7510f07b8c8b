"""What runs the divergences under each `implementation`."""

import functools

from pallas_kernels.core.backend import Implementation, Lazy
from pallas_kernels.ops.divergence import config, tpu, xla
from pallas_kernels.ops.divergence.plan import Kernels

_GPU = f"{__package__}.gpu"
_INTERPRETED = functools.partial(tpu.run, slab_by_slab=True)

IMPLEMENTATIONS: dict[Implementation, Kernels] = {
    "tpu": Kernels(config.for_tpu, tpu.run, tpu.holds_whole_rows, has_tpu_layout=True),
    "interpret": Kernels(config.for_interpreter, _INTERPRETED, tpu.holds_whole_rows, has_tpu_layout=True),
    "xla": Kernels(config.for_tpu, xla.run, xla.holds_whole_rows),
    "gpu": Kernels(config.for_gpu, Lazy(_GPU, "run"), Lazy(_GPU, "holds_whole_rows"), fast_math=True),
}
