"""Paged attention on a mesh, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_kernels as pk
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import without_gpu
from tests.sharding.tools import EXPLICIT, assert_close, collectives, mesh

pytestmark = pytest.mark.slow
SPEC = KERNELS["paged_attention"]
OWN_PAGES = np.arange(12, dtype=np.int32).reshape(4, 3)


@without_gpu
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (12, 3)], ids=["shared key heads", "parts of groups"])
def test_copies_of_the_pages_and_too_few_key_heads(heads, kv_heads, implementation):
    inputs = SPEC.inputs((4, 2, 90, heads, kv_heads, 8), "float32") | {"sinks": np.arange(heads) / 4}
    options = {"mesh": mesh(a=2, b=4), "batch_axis": "a", "head_axis": "b", "implementation": implementation}
    assert_close(pk.sharding.paged_attention(**inputs, **options), pk.paged_attention(**inputs))


def test_each_device_with_its_own_pages_sends_nothing():
    inputs = SPEC.inputs((4, 1, 90, 4, 2, 8), "float32") | {"page_table": OWN_PAGES}
    inputs["cache"] = pk.KVCache.zeros(12, 32, 2, 8, jnp.int8)
    expected = pk.paged_attention(**inputs)
    with jax.set_mesh(mesh(EXPLICIT, a=2, b=2)):
        inputs |= {name: jax.device_put(inputs[name], P("a", None, "b")) for name in SPEC.operands}
        inputs["cache"] = jax.device_put(inputs["cache"], P("a", "b"))
        step = jax.jit(lambda inputs: pk.paged_attention(**inputs))
        got = step(inputs)
        assert not collectives(step, inputs)
        foreign, _ = step(inputs | {"page_table": OWN_PAGES[[2, 1, 0, 3]]})
    assert_close(got, expected)
    assert got[1].pages.sharding.is_equivalent_to(inputs["cache"].pages.sharding, 4)
    assert np.isnan(np.asarray(foreign)).all(axis=(1, 2, 3)).tolist() == [True, False, True, False]


def test_two_writers_of_one_page_are_found_across_devices():
    inputs = SPEC.inputs((4, 1, 90, 4, 2, 8), "float32") | {"start": np.full(4, 40, np.int32)}
    options = {"mesh": mesh(a=2, b=2), "batch_axis": "a", "head_axis": "b"}
    step = jax.jit(lambda table: pk.sharding.paged_attention(**inputs | {"page_table": table}, **options))
    out, _ = step(OWN_PAGES[[0, 1, 2, 0]])
    assert np.isnan(np.asarray(out)).all(axis=(1, 2, 3)).tolist() == [True, False, False, True]


def test_pages_that_are_split_apart_from_the_batch_are_refused():
    inputs = SPEC.inputs((4, 1, 90, 4, 2, 8))
    with pytest.raises(ValueError, match="cache: expected its pages split over the first of the batch's axes"):
        pk.sharding.paged_attention(**inputs, mesh=mesh(), batch_axis="a", page_axis="b")
