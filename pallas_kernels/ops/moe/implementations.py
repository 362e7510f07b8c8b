"""What differs between the implementations. Each runs the grouped products of the same name."""

from pallas_kernels.core.backend import Implementation

# Whether it has the fused kernels of `tpu.py`.
IMPLEMENTATIONS: dict[Implementation, bool] = {"tpu": True, "interpret": True, "xla": False, "gpu": False}
