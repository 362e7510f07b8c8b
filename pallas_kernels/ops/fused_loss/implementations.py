"""What runs the fused losses under each `implementation`."""

from pallas_kernels.core.backend import Implementation
from pallas_kernels.ops.fused_loss import config, lists, tpu, tpu_config, xla
from pallas_kernels.ops.fused_loss.plan import Kernels
from pallas_kernels.pallas import tiling

_TPU = Kernels(tpu_config.for_tpu, tiling.loadable, tpu.walk, lists.TPU)

IMPLEMENTATIONS: dict[Implementation, Kernels] = {
    "tpu": _TPU,
    "interpret": _TPU,
    "xla": Kernels(config.for_xla, lambda weights: weights, xla.walk, lists.XLA, spare_bytes=256 * tiling.MIB),
}
