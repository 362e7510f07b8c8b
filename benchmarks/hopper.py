"""The GPU kernels beside their peers, for `qualification`. It prints one JSON object to a line as each is measured."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from pallas_kernels import testing
from pallas_kernels.core import chips
from pallas_kernels.ops.registry import KERNELS
from pallas_kernels.testing import timing

from . import divergence, grouped, peers, run
from .cases import Case, Contender, ours, peer

OURS, FALLBACK, OPTAX, RAGGED_DOT, MOSAIC_RAGGED_DOT = "ours", "our xla", "optax", "ragged_dot", "JAX's Mosaic kernels"
_PEER_TILES = ((128, 128, 4), (64, 256, 4), (64, 128, 4))  # Rows, columns and stages.


def _mosaic_ragged_dot() -> Contender:
    fixed = functools.partial(peers.mosaic_ragged_dot, block_k=64, grid_block_n=4)
    variants = {f"{m}x{n}": fixed(block_m=m, block_n=n, max_concurrent_steps=stages) for m, n, stages in _PEER_TILES}
    return Contender(MOSAIC_RAGGED_DOT, variants, platforms=("gpu",))


def _case(name: str, shape: tuple[int, ...], dtype: str, *others: Contender) -> Case:
    spec = KERNELS[name]
    contenders = ours(spec, OURS, implementation="gpu"), ours(spec, FALLBACK, implementation="xla"), *others
    return Case(spec, shape, dtype, contenders, edit=divergence.plain if spec.is_loss else grouped.no_bias)


def cases() -> Iterator[Case]:
    for name in ("kl_div", "kl_div_with_logits", "jsd"):
        optax = peer(OPTAX, getattr(peers, f"optax_{name}"))
        yield _case(name, (4096, 50257), "float32", optax)
        yield _case(name, (4096, 131072), "bfloat16", optax)
    others = peer(RAGGED_DOT, peers.ragged_dot), _mosaic_ragged_dot()
    yield _case("grouped_dense", (32768, 2048, 1024, 64), "bfloat16", *others)
    yield _case("grouped_dense", (8192, 4096, 14336, 8), "bfloat16", *others)
    yield _case("grouped_dense", (8192, 2048, 1024, 16), "float32")
    yield _case("moe", (4096, 2048, 1024, 64, 8), "bfloat16")
    yield _case("matmul", (8192, 8192, 8192), "bfloat16", peer("jnp.dot", lambda a, b: a @ b))
    yield _case(
        "matmul", (8192, 4096, 256), "float32", peer("jnp.dot", lambda a, b: jnp.dot(a, b, precision="highest"))
    )


def _copy_rate(elements: int) -> float:
    """Bytes read and written per second."""
    x = jax.random.normal(jax.random.key(0), (elements,), jnp.float32)
    return 2 * x.nbytes / timing.measure({"copy": functools.partial(jax.jit(jnp.copy), x)})["copy"].seconds


def measured(case: Case, copied: int) -> Iterator[run.Row]:
    """Each row also has the least work that its pass needs, and the rate of a copy timed just before."""
    rate, inputs = _copy_rate(copied), case.spec.abstract_inputs(case.shape, case.dtype)
    for row in run.measured(case):
        yield row | {
            "minimum": case.spec.minimum(inputs, row["pass"] == "training")._asdict(),
            "copy_bytes_per_second": rate,
        }


def main() -> None:
    """On a CPU this is a rehearsal: one tiny case for each op, interpreted."""
    real = chips.platform() != "cpu"
    tiny = {x.spec.name: dataclasses.replace(x, shape=(2,) * len(x.shape)) for x in reversed(list(cases()))}
    with contextlib.nullcontext() if real else testing.gpu_interpreter():
        for case in cases() if real else tiny.values():
            for row in measured(case, 2**28 if real else 2**10):
                print(json.dumps(row), flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
