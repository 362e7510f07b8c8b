"""An op's entry in the registry: all that sharding, the tests, the bridge and the benchmarks know of it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from pallas_kernels.core import calls, dry_run, meshes, splitting
from pallas_kernels.core.backend import Implementation
from pallas_kernels.core.meshes import AnyMesh, Axis
from pallas_kernels.core.op import AnyOp, resolve_policy, standard_promotion
from pallas_kernels.core.partition import Partition
from pallas_kernels.core.precision import BF16, PrecisionPolicy
from pallas_kernels.core.signature import Kind, Signature
from pallas_kernels.core.types import Keywords, Shape

Draw = Callable[[Shape], jax.Array]  # Gives standard normal float32 values.
Config = Any  # An op's frozen dataclass of tile sizes.


class Work(NamedTuple):
    """The least that any kernel must move and multiply."""

    hbm_bytes: int
    matmul_flops: int = 0


class Excerpt(NamedTuple):
    """Fewer inputs, whose output must have the very bits that it has at `place` in the whole output."""

    inputs: Keywords
    place: Any


@dataclasses.dataclass(frozen=True)
class Control:
    """A deliberately wrong variant of an op, which the checks must reject.

    Attributes:
      function: takes the op's arguments.
      fails: what must catch it: the numbers of some output or gradient, those of all, its dtype, or the check of batch
        invariance.
      dtype: the dtype of the inputs that show the fault, if not the declared one.
      emulate: the chip to emulate unless another is asked for, if the fault does not show on a CPU.
      keywords: further arguments that it needs.
    """

    name: str
    function: Callable[..., PyTree]
    fails: Literal["numbers", "all numbers", "dtype", "invariance"] = "numbers"
    dtype: DTypeLike | None = None
    emulate: str | None = None
    keywords: Keywords = dataclasses.field(default_factory=dict, compare=False)


def rounded_inputs_control(op: AnyOp) -> Control:
    """The op on float32 inputs, with the one bfloat16 pass that a TPU gives them by default."""

    def rounded(**inputs: Any) -> PyTree:
        return op(**inputs | {"policy": BF16.with_output(jnp.float32)})

    return Control("fp32 inputs rounded", rounded, dtype="float32")


def gain_control(op: AnyOp, gain: float = 0.01) -> Control:
    """The op, and its gradients, too large by `gain`, which hides easily in bfloat16's noise. Indices are off by 1."""

    def amplified(out: jax.Array) -> jax.Array:
        return (out.astype(jnp.float32) * (1 + gain)).astype(out.dtype) if calls.is_float(out) else out + 1

    return Control(f"a gain of {gain:.1%}", lambda **inputs: jax.tree.map(amplified, op(**inputs)), fails="all numbers")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class KernelSpec:
    """One op of the registry.

    Attributes:
      function: the public op.
      signature: the kind and the axes of each argument, and the mesh keywords that split them.
      implementations: the names in the op's table of implementations.
      reference: the plain float32 formula. It takes the op's arguments, up to and including `policy`.
      oracle: the same in NumPy float64, for the arguments that `make` gives. The reference is tested against it.
      axes: what the numbers in a shape mean. Each names an axis of the signature.
      make: `make(draw, shape, dtype)` gives the op's arguments.
      small_shape: quick in the interpreter, yet ragged on every axis.
      small_config: tiles that give `small_shape` several steps on every grid axis.
      real_shapes: what the bridge runs on a TPU. Checking one must fit in 16 GB.
      config: `config(inputs)` gives the tiles that the op picks by default.
      minimum: `minimum(inputs, backward)` is the least work for the output, or for that and the trained gradients.
      controls: wrong variants that the checks must reject.
      on_mesh: `on_mesh(partition, arguments)` runs the op split. None if devices have nothing to exchange.
      gpu_library: whose kernels "gpu" runs, if the op has it.
      is_loss: whether it takes rows of classes, and gives float32 results for each row.
      skips_unwanted_gradients: False if one kernel always writes all the operands' gradients.
      output_dtypes: `output_dtypes(inputs, policy)` gives each output's dtype, if not all are the policy's.
      excerpt: for a batch-invariant op, picks the inputs to run by themselves.
      same_bits: `same_bits(op, inputs, options)` gives some outputs in several ways that must agree bit for bit.
      check_data: raises a ValueError if a user's arrays cannot be what they are called.
    """

    function: AnyOp
    signature: Signature
    implementations: Collection[Implementation]
    reference: Callable[..., PyTree]
    oracle: Callable[..., np.ndarray]
    axes: tuple[str, ...]
    make: Callable[[Draw, Shape, DTypeLike], Keywords]
    small_shape: Shape
    small_config: Config
    real_shapes: tuple[Shape, ...]
    config: Callable[[Keywords], Config]
    minimum: Callable[[Keywords, bool], Work]
    controls: tuple[Control, ...]
    on_mesh: Callable[[Partition, Keywords], PyTree] | None = None
    gpu_library: Literal["Mosaic GPU", "cuDNN"] | None = None
    is_loss: bool = False
    skips_unwanted_gradients: bool = True
    output_dtypes: Callable[[Keywords, PrecisionPolicy], PyTree] | None = None
    excerpt: Callable[[Keywords], Excerpt] | None = None
    same_bits: Callable[[Callable[..., PyTree], Keywords, Keywords], Sequence[jax.Array]] | None = None
    check_data: Callable[[Keywords], None] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def operands(self) -> tuple[str, ...]:
        """The arguments whose dtypes decide the policy."""
        return tuple(name for name, argument in self.signature.arguments.items() if argument.kind == Kind.OPERAND)

    @property
    def trained(self) -> tuple[str, ...]:
        """The arguments that a training step differentiates."""
        return tuple(name for name, argument in self.signature.arguments.items() if argument.trained)

    @property
    def wrt(self) -> tuple[()] | None:
        """For `BoundFunction.with_gradients`: all the float arguments, or none if the op has no gradient."""
        return None if self.trained else ()

    def inputs(self, shape: Shape | None = None, dtype: DTypeLike | None = None, seed: int = 0) -> Keywords:
        """Random arguments; by default small, and in the declared operand dtype."""
        rng = np.random.default_rng(seed)
        return self._make(lambda shape: jnp.asarray(rng.standard_normal(shape, np.float32)), shape, dtype)

    def abstract_inputs(self, shape: Shape | None = None, dtype: DTypeLike | None = None) -> Keywords:
        """The same without the memory. Small host tables and static arguments keep their values."""
        concrete: Keywords = {}

        def device_arrays() -> Keywords:
            inputs = self._make(lambda shape: jnp.zeros(shape, jnp.float32), shape, dtype)
            concrete.update({name: x for name, x in inputs.items() if not _is_on_device(x)})
            return {name: x for name, x in inputs.items() if name not in concrete}

        return jax.eval_shape(device_arrays) | concrete

    def _make(self, draw: Draw, shape: Shape | None, dtype: DTypeLike | None) -> Keywords:
        dtype = self.function.policy.operand_dtype if dtype is None else dtype
        return self.make(draw, shape or self.small_shape, dtype)

    def resolved_policy(self, inputs: Mapping[str, Any]) -> PrecisionPolicy:
        """The policy that the op runs under when called with `inputs`."""
        dtypes = (inputs[name].dtype for name in self.operands)
        policy = resolve_policy(self.function, inputs.get("policy"), *dtypes)
        return policy.with_output(jnp.float32) if self.is_loss else policy

    @standard_promotion
    def sharded(self, mesh: AnyMesh | None = None, **keywords: Any) -> PyTree:
        """The op on a mesh. `keywords` are its arguments, and its mesh keywords."""
        named = {name: keywords.pop(name, None) for name in self.signature.mesh_keywords}
        return self._split(splitting.required_mesh(keywords, mesh), keywords, named)

    def plain_call(self, mesh: AnyMesh, given: Keywords) -> PyTree:
        """A call of the plain op on a mesh."""
        # A loss's own `class_axis` may name the axes of the user's `shard_map`, and others.
        class_axes = meshes.checked_names("class_axis", given.get("class_axis"))
        free = tuple(axis for axis in class_axes if axis not in mesh.manual_axes)
        if class_axes:
            given = given | {"class_axis": tuple(axis for axis in class_axes if axis not in free) or None}
        dry_run.check(self.function.on_one_device, self.signature, given)
        return self._split(mesh, given, {"class_axis": free} if free else {})

    def _split(self, mesh: AnyMesh, given: Keywords, named: Mapping[str, Axis]) -> PyTree:
        partition = splitting.choose(self.signature, given, mesh, named)
        return self.on_mesh(partition, given) if self.on_mesh else partition.map(self.function.on_one_device, given)


def _is_on_device(argument: PyTree) -> bool:
    return any(isinstance(x, jax.Array) for x in jax.tree.leaves(argument))
