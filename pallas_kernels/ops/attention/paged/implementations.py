"""The table of what differs between implementations."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from pallas_kernels.core.backend import Backend, Implementation
from pallas_kernels.ops.attention.paged import tpu, xla
from pallas_kernels.ops.attention.paged.cache import KVCache
from pallas_kernels.ops.attention.paged.plan import Queries
from pallas_kernels.ops.attention.paged.sequences import Sequences
from pallas_kernels.ops.attention.plan import Options


class Functions(NamedTuple):
    """Both take only possible sequences.

    Attributes:
      write: puts new keys and values in the cache.
      attend: gives the output `[B, T, N, H]`. That of padding may be anything.
    """

    write: Callable[[Backend, KVCache, jax.Array, jax.Array, Sequences], KVCache]
    attend: Callable[[Options, Backend, Queries, KVCache], jax.Array]


IMPLEMENTATIONS: dict[Implementation, Functions] = {
    "tpu": Functions(tpu.write, tpu.attend),
    "interpret": Functions(tpu.write, tpu.attend),
    "xla": Functions(xla.write, xla.attend),
}
