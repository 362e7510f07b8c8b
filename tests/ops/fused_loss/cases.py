"""Calls of the fused losses that, between them, use every argument."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.ops.registry import KERNELS

CE, DISTIL, TOP_K = (KERNELS[name] for name in ("linear_cross_entropy", "distillation_loss", "topk_distillation_loss"))
LOG_PROBS, RANKING = KERNELS["token_log_probs"], KERNELS["linear_top_k"]
RNG, TILES, INF = np.random.default_rng(0), CE.small_config, np.inf


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(jnp.dtype(dtype))


def padded(x, classes, axis):
    """NaN in the padding."""
    return np.concatenate([x, np.full_like(x.take(np.zeros(classes - x.shape[axis], int), axis), np.nan)], axis)


LABELS = np.where(RNG.random((2, 20)) < 0.2, -100, RNG.integers(5, 300, (2, 20))).astype(np.int32)
WHERE = RNG.random((2, 20)) < 0.9
HIDDEN = np.where((WHERE & (LABELS >= 0))[..., None], normal(2, 20, 16), np.float32(np.nan))
MASKED = np.where(np.arange(300) < 5, np.float32(-INF), normal(300))
SHARED = {"labels": LABELS, "where": WHERE, "num_classes": 300}
MIXED = SHARED | {"hard_weight": np.float32(0.3), "temperature": np.float32(1.7), "scale_by_temperature_squared": True}
MODELS = {
    "student_hidden": HIDDEN,
    "student_kernel": padded(normal(300, 16) / 3, 640, 0),
    "student_tied": True,
    "teacher_hidden": normal(2, 20, 24),
    "teacher_kernel": padded(normal(24, 300) / 3, 384, 1),
}
CASES = {
    "cross-entropy": (
        CE,
        SHARED
        | {"hidden": HIDDEN, "kernel": padded(normal(16, 300), 1000, 1), "bias": padded(MASKED, 1000, 0)}
        | {"z_loss": np.float32(0.01), "label_smoothing": np.float32(0.1), "reduction": "row_mean"},
    ),
    "reverse KL with caps and parts": (
        DISTIL,
        MODELS | MIXED | {"beta": 1.0, "student_soft_cap": 3.0, "teacher_soft_cap": 5.0, "return_parts": True},
    ),
    "JSD with masked classes": (
        DISTIL,
        MODELS
        | MIXED
        | {"beta": 0.3, "student_bias": padded(normal(300), 640, 0), "teacher_bias": padded(MASKED, 384, 0)},
    ),
    "top k with padding": (
        TOP_K,
        MIXED
        | {"hidden": HIDDEN, "kernel": normal(16, 300), "soft_cap": 9.0}
        | {
            "teacher_indices": np.int32(
                np.append(RNG.random((2, 20, 300)).argsort()[..., :9], np.full((2, 20, 1), -1), 2)
            )
        }
        | {"teacher_log_probs": np.append(normal(2, 20, 9), np.full((2, 20, 1), -INF, np.float32), 2)},
    ),
}

HEAD = {"hidden": HIDDEN, "kernel": padded(normal(300, 16), 384, 0), "tied": True, "bias": padded(MASKED, 384, 0)}
HEAD |= {"soft_cap": 9.0, "temperature": np.float32(0.8), "num_classes": 300}
CASES |= {
    "log-probabilities and entropy": (LOG_PROBS, HEAD | {"tokens": LABELS, "where": WHERE, "return_entropy": True}),
    "a teacher's top k": (RANKING, HEAD | {"k": 5, "where": WHERE & (LABELS >= 0)}),
    "JSD with a bucket": (
        TOP_K,
        CASES["top k with padding"][1]
        | {"tail": "bucket", "beta": 0.7, "teacher_log_probs": CASES["top k with padding"][1]["teacher_log_probs"] - 4},
    ),
}
