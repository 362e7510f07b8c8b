"""Every use of JAX's private modules."""

from jax._src.pallas.mosaic.interpret import interpret_pallas_call


def last_kernel_raced() -> bool:
    """JAX 0.10 only prints a race, so ask the detector."""
    return interpret_pallas_call.races is not None and interpret_pallas_call.races.races_found
