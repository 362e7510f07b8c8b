"""Counted work and memory, and modelled time, at real sizes. Nothing here is timed."""

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from benchmarks import fused, run
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import equations, every_tpu, training_step

CE = KERNELS["linear_cross_entropy"]
KL, JSD = (fused.distillation_case((4096, 1024, 2048, 151936), beta) for beta in (0.0, 0.5))
STUDENT, TEACHER = (2 * 4096 * size * 151936 for size in (1024, 2048))
TOKENS, CLASSES = 4096, 128256


def step_cost(size, on, wrt=CE.trained, **options):
    """The estimate of a cross-entropy step, and how many products' FLOPs it has."""
    cost = pk.estimate(*training_step(CE, CE.abstract_inputs((TOKENS, size, CLASSES)) | options, wrt), on=on)
    assert not cost.unseen and cost.vmem_bytes <= chips.TPUS[on].vmem_budget
    return cost, cost.matmul_flops / (2 * TOKENS * size * CLASSES)


@pytest.mark.slow
@every_tpu
def test_projections_of_a_distillation(on):
    def flops(case, which):
        return run.best_estimate(case, which, case.contenders[0], on)[1].matmul_flops

    assert flops(KL, "forward") <= 1.05 * (STUDENT + TEACHER)
    assert flops(KL, "training") <= 1.05 * (4 * STUDENT + 2 * TEACHER)
    assert flops(JSD, "training") <= 1.05 * (5 * STUDENT + 3 * TEACHER)


@every_tpu
def test_a_large_hidden_size_has_no_cliff(on):
    cost, products = step_cost(7168, on)
    most = 1.14 if on == "7x" else 1.12  # Its steps and loops cost twice the cycles, and it has half of the VMEM.
    assert products <= 4.05 and cost.bound == "mxu" and cost.seconds <= most * cost.busy["mxu"]


def test_fewer_products():
    everything = 4 * TOKENS * (CLASSES + 4096)
    assert step_cost(4096, "v6e", wrt=["hidden"])[1] == pytest.approx(2, rel=0.02)
    assert step_cost(4096, "v6e", scratch_bytes=everything)[1] == pytest.approx(3, rel=0.02)
    half, products = step_cost(4096, "v6e", scratch_bytes=everything // 2)
    assert products == pytest.approx(3.5, rel=0.03)
    assert half.peak_hbm_bytes <= step_cost(4096, "v6e")[0].peak_hbm_bytes + everything // 2 + 2**27


@pytest.mark.parametrize("on", ["v5p", "v6e"])
def test_masked_tokens_cost_no_products(on):
    prompts = np.arange(TOKENS) % 512 < 384
    masked, products = step_cost(4096, on, where=~prompts)
    assert products <= 1.02 and masked.seconds <= 0.35 * step_cost(4096, on)[0].seconds


@pytest.mark.parametrize(("implementation", "most"), [("tpu", 1.25 * 2**26), ("xla", 2 * 4096 * 2048)])
def test_nothing_but_a_gradient_grows_with_the_classes(implementation, most):
    """A TPU keeps one slab of the logits' gradient."""
    spec = KL.spec
    step, arrays = training_step(spec, spec.abstract_inputs(KL.shape), spec.trained, implementation=implementation)
    sizes = {getattr(x.aval, "size", 0) for eqn in equations(step, arrays) for x in eqn.outvars}
    assert sorted(sizes)[-1] == arrays["student_kernel"].size and sorted(sizes)[-2] <= most


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Its CPU compiler widens a bfloat16 array that a loop slices."
)
def test_temporaries_of_xla():
    step, arrays = training_step(KL.spec, KL.spec.abstract_inputs(KL.shape), KL.spec.trained)
    assert jax.jit(step).lower(arrays).compile().memory_analysis().temp_size_in_bytes <= 0.43 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("on", ["v5e", "v5p"])
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("linear_cross_entropy", (8192, 4096, 128256), "bfloat16"),
        ("linear_cross_entropy", (8192, 16384, 128256), "bfloat16"),
        ("distillation_loss", (4096, 4096, 8192, 128256), "bfloat16"),
        ("distillation_loss", (4096, 8192, 16384, 128256), "bfloat16"),
        ("distillation_loss", (4096, 8192, 8192, 128256), "float32"),
        ("topk_distillation_loss", (8192, 960, 151936, 1024), "bfloat16"),
    ],
)
def test_default_tiles_fit_large_models(name, shape, dtype, on):
    spec = KERNELS[name]
    for trained in {spec.trained, spec.operands}:
        step = training_step(spec, spec.abstract_inputs(shape, dtype), trained)
        assert pk.estimate(*step, on=on).vmem_bytes <= chips.TPUS[on].vmem_budget
