"""Models and times one case. Each result is a row of the JSON report."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

import pallas_kernels as pk
from pallas_kernels.core import backend, calls, chips
from pallas_kernels.core.types import Keywords, Shape
from pallas_kernels.testing import timing

from .cases import Case, Contender

Row = dict[str, Any]


def _row(case: Case, which: str, contender: Contender, **figures: Any) -> Row:
    place = {"op": case.spec.name, "case": case.title, "pass": which}
    return place | {"contender": contender.name, "ours": contender.is_ours} | figures


def _bound(
    case: Case, which: str, function: Callable[..., Any], inputs: Keywords
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The pass as a function and its arguments. A cotangent is one of them, so that making it costs nothing."""
    call, arrays = calls.bind(function, inputs)
    if which == "forward":
        return call, (arrays,)
    trained = tuple(name for name in case.spec.trained if name not in case.frozen)
    return functools.partial(call.with_gradients, wrt=trained), (arrays, jax.eval_shape(call, arrays))


def _prepared(contender: Contender, inputs: Keywords) -> Keywords:
    abstract = {name: x for name, x in inputs.items() if calls.is_abstract(x)}
    rest = {name: x for name, x in inputs.items() if name not in abstract}
    return rest | jax.eval_shape(contender.prepare, abstract)


def best_estimate(case: Case, which: str, contender: Contender, on: str) -> tuple[str, pk.Estimate] | None:
    """The contender's fastest tiles, among those that fit in HBM and in the VMEM that our own kernels may use.

    A peer's own choice for that limit is taken to fit, since our count of its live values may be too high.
    """
    chip = chips.TPUS[on]
    inputs = _prepared(contender, case.edit(case.spec.abstract_inputs(case.shape, case.dtype)))
    found = {}
    for label, function in contender.variants_for(chip).items():
        with chips.targeting(on):
            step, args = _bound(case, which, function, inputs)
        cost = pk.estimate(step, *args, on=on)
        is_trusted = label == "default" and not contender.is_ours
        if (is_trusted or cost.vmem_bytes <= chip.vmem_budget) and cost.peak_hbm_bytes <= chip.hbm_capacity_bytes:
            found[label] = cost
    return min(found.items(), key=lambda item: item[1].seconds, default=None)


def _figures(cost: pk.Estimate) -> Row | None:
    """None if the cost has no limit."""
    if math.isinf(cost.seconds):
        return None
    names = ("hbm_bytes", "matmul_flops", "vector_ops", "transcendentals", "steps", "vmem_bytes", "seconds", "bound")
    return {name: getattr(cost, name) for name in names}


def modelled(case: Case, on: str) -> Iterator[Row]:
    chip, inputs = chips.TPUS[on], case.edit(case.spec.abstract_inputs(case.shape, case.dtype))
    for which in case.passes:
        least = case.spec.minimum(inputs, which == "training")
        limit = chip.least_seconds(least.hbm_bytes, least.matmul_flops)
        for contender in case.contenders:
            if "tpu" in contender.platforms and (found := best_estimate(case, which, contender, on)):
                tiles, cost = found
                yield _row(
                    case, which, contender, chip=on, tiles=tiles, minimum=least._asdict() | {"seconds": limit},
                    best=_figures(cost.best), worst=_figures(cost), unseen=list(cost.unseen),
                )  # fmt: skip


def measured(case: Case) -> Iterator[Row]:
    """Times every variant of every contender in turns. One that does not run is left out, with its reason."""
    keys = map(jax.random.key, itertools.count())

    def draw(shape: Shape, dtype: Any = "float32") -> jax.Array:
        return jax.random.normal(next(keys), shape, dtype)

    def cotangent(x: jax.ShapeDtypeStruct) -> jax.Array:
        return draw(x.shape).astype(x.dtype)

    inputs = case.edit(case.spec.make(draw, case.shape, case.dtype))
    contenders = [x for x in case.contenders if chips.platform() in x.platforms]

    def started(which: str, contender: Contender, function: Callable[..., Any]) -> tuple[Future[Any], Any]:
        """The cotangent is random too, since a chip runs faster on constants."""
        step, args = _bound(case, which, function, contender.prepare(inputs))
        args = jax.tree.map(lambda x: cotangent(x) if isinstance(x, jax.ShapeDtypeStruct) else jax.device_put(x), args)
        return pool.submit(jax.jit(step).lower(*args).compile), args

    for which in case.passes:
        jobs, steps = {}, {}
        failures: dict[str, str] = {}
        with ThreadPoolExecutor() as pool:
            for contender in contenders:
                for label, function in contender.variants_for(backend.resolve("auto").chip).items():
                    with _noting(failures, contender.name):
                        jobs[contender.name, label] = started(which, contender, function)
        for (name, label), (job, args) in jobs.items():
            with _noting(failures, name):
                jax.block_until_ready(job.result()(*args))
                steps[name, label] = functools.partial(job.result(), *args)
        times = timing.measure(steps, rounds=7)
        for contender in contenders:
            own = {label: time for (name, label), time in times.items() if name == contender.name}
            tiles = min(own, key=own.__getitem__, default=None)
            figures = {"error": failures[contender.name]} if tiles is None else own[tiles]._asdict()
            yield _row(case, which, contender, tiles=tiles, **figures)


@contextlib.contextmanager
def _noting(failures: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures[name] = str(error).split("\n")[0]
