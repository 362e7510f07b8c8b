"""Every op. Sharding, the tests, the bridge and the benchmarks all run over this table."""

import importlib

from pallas_kernels.core.spec import KernelSpec

# The folders here. Each one's `spec.py` lists its ops as `SPECS`.
_FAMILIES = (
    "divergence",
    "grouped",
    "moe",
    "attention",
    "attention.paged",
    "fused_loss",
)

KERNELS: dict[str, KernelSpec] = {
    spec.name: spec for family in _FAMILIES for spec in importlib.import_module(f"{__package__}.{family}.spec").SPECS
}

for _spec in KERNELS.values():
    _spec.function.on_mesh = _spec.plain_call
