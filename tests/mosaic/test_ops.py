"""Compiles every op of the registry, forward and backward."""

import functools
import itertools

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import every_kernel, every_tpu, training_step
from tests.mosaic import options, tools

pytestmark = pytest.mark.mosaic

MOST_OPERATIONS = 40_000  # Users wait for the compiler too.


def verdicts(spec, calls, on, wrt=None):
    programs = {name: tools.traced(*training_step(spec, inputs, wrt), on=on) for name, inputs in calls.items()}
    found = tools.verdicts(programs, on)
    assert all(len(kernels) >= 2 for kernels in found.values()), "A backward kernel is missing."
    return found


@every_kernel
@every_tpu
def test_compiles_with_each_policy_and_option(spec, on):
    tiles = {"config": spec.small_config}  # With these, every grid axis has several steps and a ragged end.
    inputs = spec.abstract_inputs() | tiles
    wide = spec.abstract_inputs(dtype="float32") | tiles
    calls = {"default tiles": spec.abstract_inputs(), "all options": options.all_together(spec, inputs)}
    calls |= {repr(policy): wide | {"policy": policy} for policy in spec.function.policies}
    calls |= {dtype: spec.abstract_inputs(dtype=dtype) | tiles for dtype in ("bfloat16", "float16")}
    calls |= dict(options.each_alone(spec, inputs))
    tools.assert_compiled(verdicts(spec, calls, on))


@every_kernel
def test_default_kernels_are_small_at_real_sizes(spec):
    for on, shape in itertools.product(chips.TPUS, spec.real_shapes):
        found = verdicts(spec, {shape: spec.abstract_inputs(shape)}, on, spec.trained)
        tools.assert_compiled(found)
        for kernel in found[shape]:
            assert kernel.size.operations <= MOST_OPERATIONS, f"{shape} on {on}: {kernel.size}"


def test_attentions_largest_default_kernels_are_small():
    """The widest heads, the policy with the most products, and each option that adds work to a full-sized tile."""
    spec, length = KERNELS["attention"], 8000
    inputs = spec.abstract_inputs((1, length, 8, 2, 256), dtype="float32") | {
        "policy": pk.BF16X3,
        "bias": tools.array(1, 8, length, length),
        "mask": tools.array(1, 1, length, length, dtype="bool"),
        "segment_ids": tools.array(1, length, dtype="int32"),
        "logits_soft_cap": 50.0,
        "sinks": tools.array(8),
    }
    found = verdicts(spec, {"largest": inputs}, "v6e")
    tools.assert_compiled(found)
    assert max(kernel.size.operations for kernel in found["largest"]) <= MOST_OPERATIONS


@every_tpu
def test_paged_attention_with_each_cache_in_both_kernels(on):
    spec, calls = KERNELS["paged_attention"], {}
    caches = (("int8", 128), ("float8_e4m3fn", 32), ("bfloat16", 16), ("bfloat16", 1536), ("float32", 5))
    for (dtype, page_size), (length, size) in itertools.product(caches, ((1, 128), (512, 64))):
        inputs = spec.abstract_inputs((2, length, 4096, 32, 8, size))
        inputs["cache"] = jax.eval_shape(functools.partial(pk.KVCache.zeros, 64, page_size, 8, size, dtype))
        inputs["page_table"] = tools.array(2, 4096 // page_size + 1, dtype="int32")
        calls[dtype, page_size, length] = tools.traced(*training_step(spec, inputs), on=on)
    found = tools.verdicts(calls, on)
    tools.assert_compiled(found)
    assert max(kernel.size.operations for kernels in found.values() for kernel in kernels) <= MOST_OPERATIONS
