"""The fused losses in NumPy float64, sharing no code with the kernels or the references."""

import numpy as np

from pallas_kernels.ops.divergence.oracle import kl_div_with_logits, log_softmax


def linear_cross_entropy(hidden: np.ndarray, kernel: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -log_softmax(hidden @ kernel)[np.arange(len(labels)), labels]


def distillation_loss(
    student_hidden: np.ndarray,
    student_kernel: np.ndarray,
    teacher_hidden: np.ndarray,
    teacher_kernel: np.ndarray,
    temperature: float,
) -> np.ndarray:
    return kl_div_with_logits(student_hidden @ student_kernel, teacher_hidden @ teacher_kernel, temperature)


def topk_distillation_loss(
    hidden: np.ndarray,
    kernel: np.ndarray,
    teacher_indices: np.ndarray,
    teacher_log_probs: np.ndarray,
    temperature: float,
) -> np.ndarray:
    log_p = log_softmax(teacher_log_probs / temperature)
    log_q = np.take_along_axis(log_softmax(hidden @ kernel / temperature), teacher_indices, 1)
    return (np.exp(log_p) * (log_p - log_q)).sum(1)


def token_log_probs(hidden: np.ndarray, kernel: np.ndarray, tokens: np.ndarray, temperature: float) -> np.ndarray:
    return -linear_cross_entropy(hidden / temperature, kernel, tokens)


def linear_top_k(hidden: np.ndarray, kernel: np.ndarray, k: int, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    log_p = log_softmax(hidden @ kernel / temperature)
    indices = np.argsort(-log_p, kind="stable")[:, :k]
    return indices, np.take_along_axis(log_p, indices, 1)
