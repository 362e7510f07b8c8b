"""Every op. Tests, the bridge and the benchmarks run over this table."""

from pallas_kernels.distillation import spec as distillation
from pallas_kernels.divergence import spec as divergence
from pallas_kernels.flash import spec as flash
from pallas_kernels.grouped import spec as grouped
from pallas_kernels.spec import KernelSpec

KERNELS: dict[str, KernelSpec] = {
    spec.name: spec for spec in (*divergence.SPECS, *grouped.SPECS, *flash.SPECS, *distillation.SPECS)
}
