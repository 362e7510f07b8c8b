"""JAX's primitives, sorted into the kinds that the tools care about."""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.analysis.walker import Eqn, EqnPath, Var


def names(text: str) -> frozenset[str]:
    """The names in `text`, which whitespace separates."""
    return frozenset(text.split())


# These copy values without changing them.
MOVES = names("""
    broadcast_in_dim concatenate copy device_put dynamic_slice dynamic_update_slice retyped gather name
    optimization_barrier pad pcast pvary reshape reshard rev roll scatter select_n sharding_constraint slice sort
    split squeeze stack stop_gradient tile top_k transpose unstack
""")
ADDS = names("add add_any scatter-add scatter-sub sub")
SUMS = names("cumsum reduce_sum reduce_window_sum scatter-add scatter-sub")
REDUCTIONS = names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
DOTS = names("conv_general_dilated dot_general ragged_dot_general")
COLLECTIVE_SUMS = names("psum psum_invariant reduce_scatter")
COLLECTIVES = COLLECTIVE_SUMS | names("""
    all_gather all_gather_invariant all_gather_reduced all_to_all pmax pmin ppermute ragged_all_to_all unreduced_psum
    unreduced_reduce_scatter
""")
# These give back their operands, and change at most how they are typed or placed.
ANNOTATIONS = names("""
    retyped copy device_put name pcast preduced pvary reduced_vary_cast sharding_constraint stop_gradient
    vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint
""")


class OpsPerElement(NamedTuple):
    """What a TPU's vector and transcendental units do for one element of a result."""

    vector: int = 0
    transcendental: int = 0


def _each(text: str, ops: OpsPerElement) -> dict[str, OpsPerElement]:
    return dict.fromkeys(names(text), ops)


# Arithmetic element by element. A TPU has 2^x and log2, so e^x and ln take a multiplication more.
ELEMENTWISE = {
    **_each(
        """
        abs add add_any and ceil clz convert_element_type eq floor ge gt le le_to lt lt_to max min mul ne neg not or
        population_count round select_n shift_left shift_right_arithmetic shift_right_logical square sub xor
        """,
        OpsPerElement(vector=1),
    ),
    **_each("clamp integer_pow is_finite one_minus_square reduce_precision sign", OpsPerElement(vector=2)),
    **_each("erf exp2 log2 reciprocal rsqrt tanh", OpsPerElement(transcendental=1)),
    **_each("div exp log sqrt", OpsPerElement(vector=1, transcendental=1)),
    **_each("expm1 log1p rem", OpsPerElement(vector=4, transcendental=1)),
    **_each("logistic pow", OpsPerElement(vector=2, transcendental=2)),
    **_each(
        "acos asin atan atan2 cbrt cos cosh erf_inv erfc nextafter sin sinh tan",
        OpsPerElement(vector=20, transcendental=1),
    ),
}

_FOREIGN = names("call_exported custom_partitioning ffi_call io_callback pure_callback tpu_custom_call")
_FOREIGN_PREFIXES = ("dot_product_attention", "mosaic_gpu", "scaled_matmul")


def is_foreign(name: str) -> bool:
    """Whether the primitive runs code that is not in the jaxpr at all."""
    return name in _FOREIGN or name.startswith(_FOREIGN_PREFIXES)


def is_float(var: Var) -> bool:
    """Whether it holds real floats."""
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating)


def is_narrow(var: Var) -> bool:
    """Whether it holds floats of 16 bits or fewer."""
    return is_float(var) and var.aval.dtype.itemsize <= 2


def is_backward(path: EqnPath) -> bool:
    """Whether the equation that ends `path` is part of a backward pass."""
    return any("transpose(" in str(eqn.source_info.name_stack) for eqn in path)


def is_gpu_kernel(eqn: Eqn) -> bool:
    """Whether the equation launches a Mosaic GPU kernel."""
    return eqn.primitive.name == "mpmd_map" and any("mosaic_gpu" in type(x).__module__ for x in eqn.params["meshes"])
