import jax
import pytest


@pytest.fixture(autouse=True)
def highest_matmul_precision():
    """Whatever a golden test computes for itself is true float32, on any device."""
    with jax.default_matmul_precision("highest"):
        yield
