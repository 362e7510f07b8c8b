"""Each op in NumPy float64, sharing no code with the package. The functions are named after the ops."""

import numpy as np


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def kl_div(log_predictions, targets):
    return (targets * (np.log(targets) - log_predictions)).sum(-1)


def _kl(log_p, log_q):
    """Σ p·(e^−u − 1 + u), which stays accurate for divergences too small even for float64's plain sum."""
    with np.errstate(invalid="ignore"):
        u = log_p - log_q
        return np.where(log_p == -np.inf, np.exp(log_q), np.exp(log_p) * (np.expm1(-u) + u)).sum(-1)


def jsd(student_logits, teacher_logits, beta=0.5, temperature=1.0):
    log_q, log_p = (log_softmax(np.asarray(x, np.float64) / temperature) for x in (student_logits, teacher_logits))
    if beta in (0, 1):
        return _kl(log_q, log_p) if beta else _kl(log_p, log_q)
    log_m = np.logaddexp(log_p + np.log(beta), log_q + np.log1p(-beta))
    return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)


def kl_div_with_logits(student_logits, teacher_logits, temperature=1.0):
    return jsd(student_logits, teacher_logits, 0, temperature)


def grouped_dense(x, kernel, group_sizes, bias):
    parts = np.split(x, np.cumsum(group_sizes))
    return np.concatenate([rows @ weights + b for rows, weights, b in zip(parts, kernel, bias, strict=False)])


def matmul(a, b, bias):
    return a @ b + bias


def attention(query, key, value, is_causal):
    key, value = (np.repeat(x, query.shape[2] // key.shape[2], 2) for x in (key, value))
    scores = np.einsum("btnh,bsnh->bnts", query, key, optimize=True) / np.sqrt(query.shape[3])
    scores = np.where(np.tri(query.shape[1], dtype=bool) | (not is_causal), scores, -np.inf)
    return np.einsum("bnts,bsnh->btnh", np.exp(log_softmax(scores)), value, optimize=True)


def linear_cross_entropy(hidden, kernel, labels):
    return -log_softmax(hidden @ kernel)[np.arange(len(labels)), labels]


def distillation_loss(student_hidden, student_kernel, teacher_hidden, teacher_kernel, temperature):
    return jsd(student_hidden @ student_kernel, teacher_hidden @ teacher_kernel, 0, temperature)


def topk_distillation_loss(hidden, kernel, teacher_indices, teacher_log_probs, temperature):
    log_p, log_q = log_softmax(teacher_log_probs / temperature), log_softmax(hidden @ kernel / temperature)
    return (np.exp(log_p) * (log_p - np.take_along_axis(log_q, teacher_indices, 1))).sum(1)
