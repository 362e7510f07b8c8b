"""Counted traffic and modelled time. Nothing here is timed."""

import jax
import pytest

import pallas_kernels as pk
from benchmarks import paged
from pallas_kernels.core import chips
from tests.helpers import every_tpu

pytestmark = pytest.mark.slow


@every_tpu
@pytest.mark.parametrize(("kv_heads", "size", "share"), [(8, 128, 0.9), (8, 64, 0.7), (2, 128, 0.7)])
def test_decoding_keeps_hbm_busy(on, kv_heads, size, share):
    inputs, chip = paged.SPEC.abstract_inputs((64, 1, 4096, 32, kv_heads, size)), chips.TPUS[on]
    rate = paged.SPEC.minimum(inputs, False).hbm_bytes / pk.estimate(pk.paged_attention, **inputs, on=on).seconds
    assert rate >= share * chip.sustained_bytes_per_second * chip.info.num_cores


def test_only_the_pages_in_sight_are_read():
    inputs = paged.SPEC.abstract_inputs((8, 1, 32768, 32, 8, 128)) | {"local_window_size": 1024}
    read = pk.estimate(pk.paged_attention, **inputs).parts["paged_decode"].hbm_bytes
    assert read < 10 / 8 * paged.SPEC.minimum(inputs, False).hbm_bytes  # The window is 8 pages long, and touches 9.


def test_an_unknown_page_table_costs_no_less_than_a_real_one():
    inputs = paged.SPEC.abstract_inputs((4, 512, 4096, 32, 8, 128))
    unknown = inputs | {"page_table": jax.ShapeDtypeStruct(inputs["page_table"].shape, "int32")}
    real, worst = (pk.estimate(pk.paged_attention, **given).seconds for given in (inputs, unknown))
    assert real <= worst <= 1.2 * real
