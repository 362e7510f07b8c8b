"""What we know of each chip, and which one code is being traced for."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh


class Ulps(NamedTuple):
    """Worst float32 error of each function, in units in the last place (JAX's `docs/accuracy.md`)."""

    exp: float
    exp2: float
    log: float
    log1p: float
    tanh: float
    reciprocal: float


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device. `info` holds JAX's own figures, which are per core."""

    name: str
    device_kind: str
    ulps: Ulps
    info: pltpu.TpuInfo = dataclasses.field(compare=False, repr=False)

    @property
    def vmem_budget(self) -> int:
        """The most VMEM that our kernels ask for; the rest is left to the compiler."""
        return self.info.vmem_capacity_bytes * 7 // 8

    @property
    def hbm_bytes_per_second(self) -> float:
        return self.info.mem_bw_bytes_per_second * self.info.num_cores

    @property
    def bf16_flops_per_second(self) -> float:
        return self.info.bf16_ops_per_second * self.info.num_cores


def _tpu(name: str, device_kind: str, cores: int, ulps: Ulps) -> Chip:
    return Chip(name, device_kind, ulps, pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(name), cores))


CPU_ULPS = Ulps(1.5, 68.5, 1.5, 3, 5, 0.5)
TPUS = {
    chip.name: chip
    for chip in (
        _tpu("v5e", "TPU v5 lite", 1, Ulps(116, 141.5, 4030.5, 4034, 1365.5, 198)),
        _tpu("v5p", "TPU v5p", 2, Ulps(109.5, 133, 62, 63, 92, 40)),
        _tpu("v6e", "TPU v6 lite", 1, Ulps(64.5, 90, 2.5, 3, 1.5, 1.5)),
        _tpu("7x", "TPU7x", 1, Ulps(65, 90, 2.5, 3, 1.5, 1.5)),
    )
}
_OTHER_KINDS = {"TPU v5e": "v5e", "TPU v5": "v5p", "TPU v6e": "v6e"}


def named(on: str) -> Chip:
    if on not in TPUS:
        raise ValueError(f"on: expected one of {list(TPUS)}, got {on!r}")
    return TPUS[on]


def _device() -> Any:
    """The device, abstract or real, that code traced here will run on."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def platform() -> str:
    return _device().platform


def current() -> Chip | None:
    """The TPU that code is being traced for, if any."""
    if platform() != "tpu":
        return None
    kind = _device().device_kind
    for chip in TPUS.values():
        if kind == chip.device_kind or _OTHER_KINDS.get(kind) == chip.name:
            return chip
    return Chip(kind, kind, TPUS["v5e"].ulps, pltpu.get_tpu_info())  # No published errors: assume the worst.


def targeting(on: str) -> contextlib.AbstractContextManager[object]:
    """A context in which code is traced for the TPU called `on`, on any machine."""
    chip, mesh = named(on), jax.sharding.get_abstract_mesh()
    device = AbstractDevice(chip.device_kind, chip.info.num_cores, "tpu")
    return jax.sharding.use_abstract_mesh(
        AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
    )
