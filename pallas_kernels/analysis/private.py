"""Every use of JAX's private modules.

Each function imports what it needs itself. When a new JAX renames something, only the tool that uses it breaks.
"""

import contextlib
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jax.typing import DTypeLike

from pallas_kernels.analysis import walker
from pallas_kernels.analysis.walker import Eqn, Jaxpr


def expanded(closed: Jaxpr) -> Jaxpr:
    """The closed jaxpr with JAX's high-level primitives, such as `searchsorted`, written out in ordinary ones."""
    from jax._src.interpreters import partial_eval

    return partial_eval.lower_jaxpr2(closed) if closed.jaxpr.is_high else closed


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    """The closed jaxpr without equations whose results are unused, which XLA deletes. It takes the same inputs."""
    from jax._src.interpreters import partial_eval

    lifted = partial_eval.convert_constvars_jaxpr(closed.jaxpr)
    body, _ = partial_eval.dce_jaxpr(lifted, used_outputs=[True] * len(lifted.outvars), instantiate=True)
    num_consts = len(closed.consts)
    body = body.replace(constvars=body.invars[:num_consts], invars=body.invars[num_consts:])
    return core.ClosedJaxpr(body, closed.consts)


@contextlib.contextmanager
def tpu_info_from(device: Callable[[], jax.sharding.AbstractDevice | None]) -> Iterator[None]:
    """A context in which `pltpu.get_tpu_info` describes `device()`, if there is one, and not the mesh's devices."""
    module = sys.modules[pltpu.TpuInfo.__module__]

    def replaced(name: str, attribute: str) -> contextlib.AbstractContextManager[object]:
        real = getattr(module, name)
        return mock.patch.object(module, name, lambda: getattr(device(), attribute, None) or real())

    with replaced("get_device_kind", "device_kind"), replaced("get_num_device_cores", "num_cores"):
        yield


_CASTS_CONSTANTS = jax.make_user_context(False)  # It is part of `jit`'s cache key too.


@contextlib.contextmanager
def with_casts_of_constants() -> Iterator[None]:
    """A context in which a trace keeps the cast of a scalar that the cast changes. JAX would record only its result."""
    from jax._src.interpreters import partial_eval
    from jax._src.lax import lax as lax_internal

    convert, rules = lax_internal._convert_element_type, partial_eval.const_fold_rules
    fold = rules[lax.convert_element_type_p]

    def is_changed(x: object, dtype: DTypeLike | None) -> bool:
        if not _CASTS_CONSTANTS.value or dtype is None or not jnp.issubdtype(dtype, jnp.floating):
            return False
        if isinstance(x, jax.Array) or not isinstance(x, float | int | np.generic | np.ndarray) or np.ndim(x):
            return False
        if np.iscomplexobj(x) or not math.isfinite(value := float(x)):  # type: ignore[arg-type]
            return False
        with np.errstate(all="ignore"):
            cast = float(np.array(value).astype(dtype))
        return cast != value and (jnp.dtype(dtype).itemsize <= 2 or cast in (0, math.inf, -math.inf))

    def converted(x: Any, new_dtype: np.dtype | None = None, *args: Any, **kwargs: Any) -> jax.Array:
        if new_dtype is not None and is_changed(x, new_dtype) and jnp.dtype(new_dtype).itemsize <= 2:
            x = lax.copy_p.bind(np.float32(x))
        return convert(x, new_dtype, *args, **kwargs)

    def folded(constants: list[Any], params: dict[str, Any], *args: Any) -> object:
        return None if is_changed(constants[0], params["new_dtype"]) else fold(constants, params, *args)

    with (
        mock.patch.object(lax_internal, "_convert_element_type", converted),
        mock.patch.dict(rules, {lax.convert_element_type_p: folded}),
        _CASTS_CONSTANTS(True),
    ):
        yield


def without_refs(closed: Jaxpr) -> Jaxpr:
    """The closed jaxpr with the refs that it makes for itself turned into values."""
    from jax._src.state import discharge

    if not any(eqn.primitive.name in ("new_ref", "empty_ref") for eqn in walker.equations(closed)):
        return closed  # It would inline the calls of custom derivatives, which hold the user's lines.
    return discharge.discharge_state(closed, should_discharge=False)


def in_the_fast_interpreter(kernel: Eqn, *args: jax.Array) -> Sequence[jax.Array]:
    """Runs a `pallas_call` as ordinary JAX code, which a trace can then see."""
    from jax._src.pallas import hlo_interpreter

    params = {name: x for name, x in kernel.params.items() if name != "interpret"}
    return hlo_interpreter.pallas_call_hlo_interpret(*args, **params)


def program_id_primitive() -> core.Primitive:
    """The primitive of `pl.program_id`, which can be traced only inside a kernel."""
    from jax._src.pallas import primitives

    return primitives.program_id_p


def last_kernel_raced() -> bool:
    """Whether the TPU interpreter saw a race in the last kernel that it ran. JAX 0.10 only prints one."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    return interpret_pallas_call.races is not None and interpret_pallas_call.races.races_found


@contextlib.contextmanager
def watching_gpu_races() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether any kernel has raced. JAX 0.11 only prints a race, and forgets it."""
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    make_detector = gpu_callbacks.GPURaceDetectionState
    detectors: list[gpu_callbacks.GPURaceDetectionState] = []  # The latest, and those that found a race.

    def make_and_keep_detector(*args: Any, **kwargs: Any) -> object:
        detector = make_detector(*args, **kwargs)
        detectors[:] = [earlier for earlier in detectors if earlier.races_found]
        detectors.append(detector)
        return detector

    def has_raced() -> bool:
        return any(detector.races_found for detector in detectors)

    try:
        with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", make_and_keep_detector):
            yield has_raced
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()  # After an error in a kernel, every later one would repeat it.


@contextlib.contextmanager
def gpu_arithmetic(
    multiply_add: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    approximate: Mapping[str, Callable[[np.ndarray], np.ndarray]],
) -> Iterator[None]:
    """A context in which the GPU interpreter takes its arithmetic from these NumPy functions.

    Args:
      multiply_add: gives `total + a·b` from `total`, `a` and `b`, for the tensor cores.
      approximate: the functions of kernels that set `approx_math`, by primitive.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

    class DeferredProduct:
        """Stands in for `np.matmul`. The interpreter computes `total + np.matmul(a, b)`; the model needs all three."""

        __array_ufunc__ = None  # Makes NumPy leave the addition to `__radd__`.

        def __init__(self, a: np.ndarray, b: np.ndarray, dtype: DTypeLike) -> None:
            self.a = a
            self.b = b

        def __radd__(self, total: np.ndarray) -> np.ndarray:
            return multiply_add(total, self.a, self.b)

    interpreter = jaxpr_interpret.JaxprInterpreter
    exact_arithmetic = interpreter._interpret_arithmetic_primitive

    def arithmetic(
        self: jaxpr_interpret.JaxprInterpreter, eqn: Eqn, read_operands: Callable[[], Sequence[jax.Array]]
    ) -> jax.Array:
        name = eqn.primitive.name
        if name in approximate and getattr(self.compiler_params, "approx_math", False):
            return jax.pure_callback(approximate[name], eqn.outvars[0].aval, *read_operands())
        return exact_arithmetic(self, eqn, read_operands)

    numpy_with_model = types.SimpleNamespace(**vars(np) | {"matmul": DeferredProduct})
    with (
        mock.patch.object(gpu_callbacks, "np", numpy_with_model),
        mock.patch.object(interpreter, "_interpret_arithmetic_primitive", arithmetic),
    ):
        yield


_HAS_OWN_LINES = jax.make_user_context(False)  # Only so that JAX does not reuse a trace that was made without them.


@contextlib.contextmanager
def own_lines_in_kernels() -> Iterator[None]:
    """A context in which a kernel's equations record their own lines.

    While JAX runs a custom derivative's rules, it gives every equation the line that called the custom function.
    """
    from jax._src import source_info_util
    from jax._src.pallas import core as pallas_core
    from jax._src.pallas import mpmd

    def without_inherited_line(tracing_context: Callable[..., Any]) -> Callable[..., Any]:
        @contextlib.contextmanager
        def context(*args: object) -> Iterator[None]:
            state = source_info_util._source_info_context
            inherited = state.context
            state.context = source_info_util.SourceInfo(None, inherited.name_stack)
            try:
                with tracing_context(*args):
                    yield
            finally:
                state.context = inherited

        return context

    with contextlib.ExitStack() as patches:
        for owner, name in ((pallas_core.GridMapping, "trace_env"), (mpmd, "mpmd_map_tracing_context")):
            patches.enter_context(mock.patch.object(owner, name, without_inherited_line(getattr(owner, name))))
        patches.enter_context(_HAS_OWN_LINES(True))
        yield
