"""Makes this machine answer as another chip would, when code that is being traced asks where it runs.

That covers `jax.default_backend()`, the `platform` and `device_kind` of any device or backend, `jax.devices("tpu")` and
`pltpu.get_tpu_info()`. The devices stay the real ones, so meshes work, and JAX itself is told the truth. So is any
other thread, and a module that is being imported, which would keep the answer.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import jax
from jax.sharding import AbstractDevice

from pallas_kernels.analysis import private
from pallas_kernels.core import chips

_TOLD_THE_TRUTH = ("jax._src.", "jaxlib.", "pallas_kernels.")

# It is part of `jit`'s cache key, so a function that has already run here is traced again.
_DISGUISE = jax.make_user_context(None)


@contextlib.contextmanager
def as_chip(on: str) -> Iterator[None]:
    """A context in which this machine passes for the TPU called `on`, or for "h100"."""
    if on == "h100":
        device = AbstractDevice(chips.H100.kind, None, "gpu")
    else:
        chip = chips.named(on)
        device = AbstractDevice(chip.device_kind, chip.info.num_cores, "tpu")
    with _PATCHES.installed(), _DISGUISE(device):
        yield


class _Patches:
    """They are global, so they are removed only when the last thread is done with them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(_patched())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()


_PATCHES = _Patches()


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    client = type(jax.devices()[0].client)
    with contextlib.ExitStack() as stack:
        for owner, name in ((jax.Device, "platform"), (jax.Device, "device_kind"), (client, "platform")):
            stack.enter_context(mock.patch.object(owner, name, _disguised_property(name, vars(owner)[name])))
        for name in ("devices", "local_devices", "device_count", "local_device_count"):
            stack.enter_context(mock.patch.object(jax, name, _with_the_disguised_backend(getattr(jax, name))))
        stack.enter_context(private.tpu_info_from(_tpu))
        yield


def _tpu() -> AbstractDevice | None:
    device = _DISGUISE.value
    return device if device and device.platform == "tpu" else None


def _disguised_property(name: str, real: property) -> property:
    def get(owner: object) -> str:
        frame = inspect.currentframe()
        if _DISGUISE.value and frame and _is_deceived(frame.f_back):
            return getattr(_DISGUISE.value, name)
        return real.__get__(owner)

    return property(get)


def _is_deceived(asker: FrameType | None) -> bool:
    if asker and asker.f_code is jax.default_backend.__code__:
        asker = asker.f_back
    if asker is None or asker.f_code.co_name == "<module>":
        return False
    return not asker.f_globals.get("__name__", "").startswith(_TOLD_THE_TRUTH)


def _with_the_disguised_backend(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which takes the disguise's platform to mean the default backend."""

    def translated(argument: object) -> object:
        return None if _DISGUISE.value and argument == _DISGUISE.value.platform else argument

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> Any:
        return function(*map(translated, args), **{name: translated(x) for name, x in kwargs.items()})

    return wrapper
