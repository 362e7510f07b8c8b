"""What we know of each chip, and which one code is being traced for."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh
from jaxtyping import PyTree

Device: TypeAlias = jax.Device | AbstractDevice


class Ulps(NamedTuple):
    """Worst float32 error of each function, in units in the last place (JAX's `docs/accuracy.md`)."""

    exp: float
    exp2: float
    expm1: float
    log: float
    log1p: float
    logistic: float
    tanh: float
    reciprocal: float
    truncation: float = 0  # What a matrix unit drops from its running sum with each product, on average.


class Rates(NamedTuple):
    """What one core of a TPU sustains. `python -m benchmarks.calibration --fit` derives it from real timings."""

    hertz: float  # The default clock rate.
    hbm_share: float  # Of the peak bandwidth.
    latency_seconds: float  # Of a copy.
    launch_seconds: float  # Of a kernel.
    mxu_share: float  # Of the matrix unit's peak for each cycle.
    exposed_share: float  # Of the other units' work, what the busiest does not hide.
    # For each register.
    vector_cycles: float
    transcendental_cycles: float
    load_cycles: float
    store_cycles: float
    cross_lane_cycles: float
    # For each of what `Usage` counts under these names.
    scalar_cycles: float
    branch_cycles: float
    copy_cycles: float
    step_cycles: float
    stretch_cycles: float


@dataclasses.dataclass(frozen=True)
class Chip:
    """A TPU, as one JAX device.

    Attributes:
      name: what users pass as `on`.
      device_kind: what JAX calls it.
      ulps: the errors of its elementary functions.
      hertz: the clock rate at which its peaks are quoted, from XLA's `platform_info.py`.
      rates: what it sustains.
      info: JAX's own figures, which are per core. The properties below cover all cores.
      is_known: False if JAX does not know the chip. `info` is then another's, and no kernel can be built for it.
    """

    name: str
    device_kind: str
    ulps: Ulps
    hertz: float
    rates: Rates
    info: pltpu.TpuInfo = dataclasses.field(compare=False, repr=False)
    is_known: bool = True

    @property
    def suits_kernels(self) -> bool:
        """Before v5 a core has 16 MiB of VMEM, which our tiles are not made for."""
        return self.is_known and self.info.generation >= 5

    @property
    def vmem_budget(self) -> int:
        """The most of a core's VMEM that our kernels ask for; the rest is left to the compiler."""
        return self.info.vmem_capacity_bytes * 7 // 8

    @property
    def hbm_bytes_per_second(self) -> float:
        return self.info.mem_bw_bytes_per_second * self.info.num_cores

    @property
    def hbm_capacity_bytes(self) -> int:
        return self.info.hbm_capacity_bytes * self.info.num_cores

    @property
    def link_bytes_per_second(self) -> float:
        """Of one ICI link, each way. From "How to Scale Your Model"; 7x's is from third parties' reports."""
        return {"v5e": 45e9, "v5p": 90e9, "v6e": 90e9, "7x": 100e9}[self.name]

    @property
    def bf16_flops_per_second(self) -> float:
        return self.info.bf16_ops_per_second * self.info.num_cores

    @property
    def ridge_rows(self) -> float:
        """The roofline's ridge point: the rows whose product with bfloat16 weights takes as long as their copy."""
        return self.bf16_flops_per_second / self.hbm_bytes_per_second

    @property
    def sustained_bytes_per_second(self) -> float:
        """Between HBM and one core."""
        return self.info.mem_bw_bytes_per_second * self.rates.hbm_share

    @property
    def vector_ops_per_second(self) -> float:
        """Assumes four operations on 8×128 registers per cycle."""
        return 4 * self.info.num_sublanes * self.info.num_lanes * self.hertz * self.info.num_cores

    def least_seconds(self, hbm_bytes: float, matmul_flops: float) -> float:
        """The roofline: the time that the slower of HBM and the matrix unit needs at its peak rate.

        Args:
          hbm_bytes: the bytes read from HBM and written to it.
          matmul_flops: the FLOPs of the matrix unit, which are taken to run at its bfloat16 rate.

        Returns:
          A time that no kernel with this much work can beat.
        """
        return max(hbm_bytes / self.hbm_bytes_per_second, matmul_flops / self.bf16_flops_per_second)


class Card(NamedTuple):
    """An NVIDIA GPU."""

    kind: str
    capability: tuple[int, ...]  # (9, 0) is Hopper.
    processors: int  # Streaming multiprocessors.


CPU_ULPS = Ulps(exp=1.5, exp2=68.5, expm1=6.5, log=1.5, log1p=3, logistic=2.5, tanh=5, reciprocal=0.5)
# Tensor cores truncate their sum after every 16 products; see `analysis/numerics/h100_rounding.py`.
GPU_ULPS = Ulps(exp=2, exp2=69, expm1=1.5, log=1, log1p=1, logistic=4, tanh=5.5, reciprocal=1, truncation=0.5 / 16)
# Mosaic GPU's `approx_math`. Near 1, only an absolute error bounds that log; and there is no expm1 or log1p.
FAST_GPU_ULPS = GPU_ULPS._replace(exp=69, expm1=math.inf, log=math.inf, log1p=math.inf)
_V5E_ULPS = Ulps(exp=116, exp2=141.5, expm1=1772, log=4030.5, log1p=4034, logistic=243, tanh=1365.5, reciprocal=198)
_V5P_ULPS = Ulps(exp=109.5, exp2=133, expm1=1357.5, log=62, log1p=63, logistic=124, tanh=92, reciprocal=40)
_V6E_ULPS = Ulps(exp=64.5, exp2=90, expm1=3.5, log=2.5, log1p=3, logistic=65.5, tanh=1.5, reciprocal=1.5)
_7X_ULPS = Ulps(exp=65, exp2=90, expm1=3.5, log=2.5, log1p=3, logistic=64, tanh=1.5, reciprocal=1.5)

_RATES = {
    "v5e": Rates(
        hertz=1.5e9,
        hbm_share=0.896,
        latency_seconds=1.1e-6,
        launch_seconds=2.01e-6,
        mxu_share=1,
        exposed_share=0.0795,
        vector_cycles=0.25,
        transcendental_cycles=2.75,
        load_cycles=0.333,
        store_cycles=0.701,
        cross_lane_cycles=1.77,
        scalar_cycles=0.365,
        branch_cycles=5.81,
        copy_cycles=25.1,
        step_cycles=329,
        stretch_cycles=85.8,
    ),
    "v5p": Rates(
        hertz=1.75e9,
        hbm_share=0.993,
        latency_seconds=7e-7,
        launch_seconds=2.04e-6,
        mxu_share=0.967,
        exposed_share=0.0223,
        vector_cycles=0.25,
        transcendental_cycles=2.75,
        load_cycles=0.333,
        store_cycles=0.86,
        cross_lane_cycles=1.79,
        scalar_cycles=0.398,
        branch_cycles=6.33,
        copy_cycles=26,
        step_cycles=329,
        stretch_cycles=103,
    ),
    "v6e": Rates(
        hertz=1.75e9,
        hbm_share=0.861,
        latency_seconds=6e-7,
        launch_seconds=2.01e-6,
        mxu_share=0.915,
        exposed_share=0.0543,
        vector_cycles=0.25,
        transcendental_cycles=1.71,
        load_cycles=0.333,
        store_cycles=0.56,
        cross_lane_cycles=1.24,
        scalar_cycles=0.422,
        branch_cycles=7.83,
        copy_cycles=23.1,
        step_cycles=168,
        stretch_cycles=105,
    ),
    "7x": Rates(
        hertz=1.9e9,
        hbm_share=0.835,
        latency_seconds=7e-7,
        launch_seconds=1.95e-6,
        mxu_share=0.939,
        exposed_share=0.0115,
        vector_cycles=0.25,
        transcendental_cycles=1.87,
        load_cycles=0.333,
        store_cycles=0.502,
        cross_lane_cycles=2.81,
        scalar_cycles=0.459,
        branch_cycles=12.4,
        copy_cycles=22,
        step_cycles=519,
        stretch_cycles=232,
    ),
}


def _tpu(name: str, device_kind: str, ulps: Ulps, *, cores: int, hertz: float) -> Chip:
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(name), cores)
    return Chip(name, device_kind, ulps, hertz, _RATES[name], info)


TPUS = {
    chip.name: chip
    for chip in (
        _tpu("v5e", "TPU v5 lite", _V5E_ULPS, cores=1, hertz=1.5e9),
        _tpu("v5p", "TPU v5p", _V5P_ULPS, cores=2, hertz=1.75e9),
        _tpu("v6e", "TPU v6 lite", _V6E_ULPS, cores=1, hertz=1.75e9),
        _tpu("7x", "TPU7x", _7X_ULPS, cores=1, hertz=2.2e9),
    )
}
_OTHER_KINDS = {"TPU v5e": "v5e", "TPU v5": "v5p", "TPU v6e": "v6e"}  # More device kinds of the same chips.
H100 = Card("NVIDIA H100 80GB HBM3", capability=(9, 0), processors=132)


class _Target(NamedTuple):
    """The device that `targeting` or `following` has chosen. Unlike a mesh, this also holds inside `shard_map`."""

    device: Device | None = None
    is_emulated: bool = False


_TARGET = jax.make_user_context(_Target())
INTERPRETING_GPU = jax.make_user_context(False)


# Chips by name.


def named(on: str) -> Chip:
    """The TPU that a user calls `on`."""
    if on not in TPUS:
        raise ValueError(f"on: expected one of {list(TPUS)}, got {on!r}")
    return TPUS[on]


def check_tpu_or_h100(on: str) -> None:
    """Checks the `on` of a tool that also knows a GPU."""
    if on != "h100" and on not in TPUS:
        raise ValueError(f"on: expected one of {[*TPUS, 'h100']}, got {on!r}")


def ulps_of(on: str) -> Ulps:
    """The errors of the TPU called `on`, or of "h100"."""
    check_tpu_or_h100(on)
    return GPU_ULPS if on == "h100" else TPUS[on].ulps


# Choosing the device that code is traced for.


@contextlib.contextmanager
def targeting(on: str, emulated: bool = False) -> Iterator[None]:
    """A context in which code is traced for the TPU called `on`, on any machine.

    Args:
      on: the TPU's name.
      emulated: whether the code will then run here, so that its kernels must be interpreted.
    """
    chip = named(on)
    device = AbstractDevice(chip.device_kind, chip.info.num_cores, "tpu")
    # Pallas reads the chip from the mesh. A user's own mesh must stay as it is, or their `shard_map` would refuse it.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = AbstractMesh((), (), abstract_device=device)
    with _TARGET(_Target(device, emulated)), jax.sharding.use_abstract_mesh(mesh):
        yield


def targeting_if_tpu(on: str, emulated: bool = False) -> contextlib.AbstractContextManager[None]:
    """`targeting`, for the tools that also take "h100". For that, code is traced as it would be anyway."""
    check_tpu_or_h100(on)
    return contextlib.nullcontext() if on == "h100" else targeting(on, emulated)


def following(arguments: PyTree) -> contextlib.AbstractContextManager[None]:
    """A context in which code is traced for the device that holds the arrays among `arguments`, if that can be seen."""
    device = _device_of([x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)])
    is_already_chosen = _TARGET.value.device is not None
    if device is None or is_already_chosen or device.device_kind == _device().device_kind:
        return contextlib.nullcontext()
    return _TARGET(_Target(device))


def _device_of(arrays: list[jax.Array]) -> Device | None:
    """Where JAX will compute on these arrays, or None if they do not say."""
    values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in arrays]
    if any(value is None for value in values):
        # A traced array shows its device only if it is on a mesh.
        devices = (jax.typeof(x).sharding.mesh.abstract_device for x in arrays if isinstance(x, jax.core.Tracer))
        return next(filter(None, devices), None)
    committed = (x for x in values if isinstance(x, jax.Array) and x.committed)
    return next((device for x in committed for device in x.sharding.device_set), None)


# Asking which device that is.


def _device() -> Device:
    """The device that code traced here will run on."""
    device = _TARGET.value.device or jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    if device is None or isinstance(device, str):  # The default device may be given as a platform's name.
        return jax.devices(device)[0]
    return device


def platform() -> str:
    """The platform that code is being traced for, such as "cpu" or "tpu"."""
    return _device().platform


def emulated() -> bool:
    """Whether code is being traced for a TPU that is only emulated."""
    return _TARGET.value.is_emulated


def current() -> Chip | None:
    """The TPU that code is being traced for, if any."""
    if platform() != "tpu":
        return None
    device = _device()
    for chip in TPUS.values():
        if device.device_kind == chip.device_kind or _OTHER_KINDS.get(device.device_kind) == chip.name:
            return chip
    return _unlisted_tpu(device)


def _unlisted_tpu(device: Device) -> Chip:
    """A TPU of another generation: its own capacities if JAX knows them, and v5e's errors, which are the worst."""
    kind = device.device_kind
    chip = dataclasses.replace(TPUS["v5e"], name=kind, device_kind=kind)
    abstract_device = AbstractDevice(kind, device.num_cores, "tpu")
    try:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=abstract_device)):
            return dataclasses.replace(chip, info=pltpu.get_tpu_info())
    except ValueError:
        return dataclasses.replace(chip, is_known=False)


def card() -> Card | None:
    """The NVIDIA GPU that code is being traced for, if any."""
    device = _device()
    if device.platform not in ("gpu", "cuda"):
        return None
    if isinstance(device, AbstractDevice):  # Inside `shard_map`. Only a real device has a compute capability.
        real = next((x for x in jax.local_devices() if x.device_kind == device.device_kind), None)
        return None if real is None else _as_card(real)
    return _as_card(device)


def _as_card(device: jax.Device) -> Card | None:
    capability = getattr(device, "compute_capability", "").split(".")
    if not all(part.isdecimal() for part in capability):  # AMD's GPUs name their capability instead of numbering it.
        return None
    return Card(device.device_kind, tuple(map(int, capability)), device.core_count)


def processors() -> int:
    """The streaming multiprocessors of the card, or else of an H100."""
    if INTERPRETING_GPU.value:
        return 2  # So few that small inputs make blocks loop.
    return (card() or H100).processors


def ulps() -> Ulps:
    """The errors of the device that code is being traced for."""
    if INTERPRETING_GPU.value:
        return CPU_ULPS._replace(truncation=GPU_ULPS.truncation)
    if tpu := current():
        return tpu.ulps
    return CPU_ULPS if platform() == "cpu" else GPU_ULPS
