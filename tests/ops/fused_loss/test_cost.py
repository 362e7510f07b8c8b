"""Counted work and memory at 4,096 tokens and 151,936 classes. Nothing here is timed."""

import jax
import pytest

import pallas_kernels as pk
from benchmarks import fused, run
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from tests.helpers import equations, every_tpu, training_step

CROSS_ENTROPY = fused.cross_entropy_case((4096, 1024, 151936))
KL, JSD = (fused.distillation_case((4096, 1024, 2048, 151936), beta) for beta in (0.0, 0.5))
STUDENT, TEACHER = (2 * 4096 * size * 151936 for size in (1024, 2048))


@every_tpu
def test_projections_and_bounds(on):
    def cost(case, which):
        found = run.best_estimate(case, which, case.contenders[0], on)[1]
        assert found.best.bound == "mxu" and not found.unseen and found.vmem_bytes <= chips.TPUS[on].vmem_budget
        return found

    assert cost(KL, "forward").matmul_flops <= 1.05 * (STUDENT + TEACHER)
    assert cost(KL, "training").matmul_flops <= 1.05 * (4 * STUDENT + 2 * TEACHER)
    assert cost(JSD, "training").matmul_flops <= 1.05 * (5 * STUDENT + 3 * TEACHER)
    assert STUDENT / cost(CROSS_ENTROPY, "forward").seconds >= 0.9 * chips.TPUS[on].bf16_flops_per_second


@pytest.mark.parametrize("implementation", ["tpu", "xla"])
def test_nothing_is_larger_than_a_gradient(implementation):
    spec = KL.spec
    step, arrays = training_step(spec, spec.abstract_inputs(KL.shape), spec.trained, implementation=implementation)
    sizes = {getattr(x.aval, "size", 0) for eqn in equations(step, arrays) for x in eqn.outvars}
    assert sorted(sizes)[-1] == arrays["student_kernel"].size and sorted(sizes)[-2] <= 2 * arrays["teacher_hidden"].size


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
