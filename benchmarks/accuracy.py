"""The losses' worst error against float64, on a CPU and under each chip's emulated rounding."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import pallas_kernels as pk
from pallas_kernels import testing
from pallas_kernels.core import backend, chips
from pallas_kernels.testing import interpreters


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64).astype(np.longdouble)
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _kl(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    return (np.exp(log_p) * (log_p - log_q)).sum(-1)


def divergences() -> Table:
    """Logits near −100 and 50,257 classes, with divergences from about 1e-8 to 5. In bfloat16 they are near 0."""
    rng = np.random.default_rng(0)
    student = (3 * rng.standard_normal((64, 50257)) - 100).astype(np.float32)
    teacher = (student + np.geomspace(1.5e-4, 4, 64)[:, None] * rng.standard_normal(student.shape)).astype(np.float32)
    log_q, log_p = _log_softmax(student), _log_softmax(teacher)
    log_m = np.logaddexp(log_p, log_q) - np.log(np.longdouble(2))
    stored = log_q.astype(np.float32), np.exp(log_p).astype(np.float32)
    narrow = tuple((x + 100).astype(jnp.bfloat16) for x in (student, teacher))
    has_gpu_kernels = jax.__version_info__ >= backend.GPU_JAX
    table = Table("op", "inputs", "error", "CPU", *chips.TPUS, *["H100"] * has_gpu_kernels)
    for op, args, exact, kind in (
        (pk.kl_div_with_logits, (student, teacher), _kl(log_p, log_q), "relative"),
        (pk.jsd, (student, teacher), (_kl(log_p, log_m) + _kl(log_q, log_m)) / 2, "relative"),
        (pk.kl_div_with_logits, narrow, _kl(*map(_log_softmax, narrow[::-1])), "relative"),
        (pk.kl_div, stored, _kl(np.log(stored[1].astype(np.longdouble)), stored[0]), "absolute"),
    ):
        kernel: Callable[..., jax.Array] = functools.partial(op, implementation="interpret")
        errors = [
            np.asarray(jax.jit(f)(*args)) - exact for f in (kernel, *(pk.emulate(kernel, on) for on in chips.TPUS))
        ]
        if has_gpu_kernels:
            with testing.gpu_interpreter():
                errors.append(np.asarray(op(*args, implementation="gpu")) - exact)
        worst = (np.abs(x / exact if kind == "relative" else x).max() for x in errors)
        table.add_row(op.__name__, args[0].dtype.name, kind, *(f"{x:.0e}" for x in worst))
    return table


def fused() -> Table:
    """A student of hidden size 1024, and a teacher whose logits differ from it by 1e-4 times normal noise."""
    rng = np.random.default_rng(0)
    hidden, kernel = rng.standard_normal((16, 1024), np.float32), rng.standard_normal((1024, 50257), np.float32) / 16
    teacher = kernel + np.float32(1e-4 / 32) * rng.standard_normal(kernel.shape, np.float32)
    exact = _kl(*(_log_softmax(hidden.astype(np.float64) @ x) for x in (teacher, kernel)))
    table = Table("distillation_loss", "divergence", "worst relative error")
    for name in ("xla", "interpret"):
        loss = np.asarray(pk.distillation_loss(hidden, kernel, hidden, teacher, implementation=name))
        table.add_row(name, f"{exact.mean():.0e}", f"{np.abs(loss / exact - 1).max():.1e}")
    return table


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", interpreters.GPU_INTERPRETER_THREADS)
    Console().print(divergences(), fused())
