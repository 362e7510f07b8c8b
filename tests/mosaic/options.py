"""A value for each option of an op, made from its signature."""

import jax
import jax.numpy as jnp

from pallas_kernels.core.signature import Kind

# A signature does not say what a static option takes, so a new one needs a line here. Prefixes such as `student_` are
# left out. The first value is the one that is combined with the other options.
_STATIC_VALUES = {
    "beta": (0.3, 0.0, 1.0),
    "soft_cap": (30.0,),
    "local_window_size": (100, (40, 7)),
    "num_classes": (555,),
    "reduction": ("row_mean",),
    "scratch_bytes": (2**17, 2**30),
    "tail": ("bucket", "renormalize"),
    "k": (1, 130),
    "checkpoint_name": ("saved",),
    "gated_activation": (lambda gate, up: (jnp.clip(up, -7, 7) + 1) * jax.nn.gelu(jnp.minimum(gate, 7)),),
    "activation": (jax.nn.relu, jax.nn.gelu),
}
_DTYPES = {Kind.FLOATS: jnp.float32, Kind.INTEGERS: jnp.int32, Kind.MASK: jnp.bool_, Kind.SCALAR: jnp.float32}
_SAME_AXIS = {"all_tokens": "length", "all_keys": "keys"}  # On one device.
_ONLY_WITH = {"hard_weight": "labels", "beta": "tail"}


def each_alone(spec, inputs):
    """For each value of each option, its name and the inputs with it. An option that `inputs` has is changed."""
    every = _values(spec, inputs)
    for name, values in every.items():
        other = _ONLY_WITH.get(name)
        needed = {other: every[other][0]} if other in every else {}
        for value in values:
            yield f"{name}={value}", _with(spec, inputs, needed | {name: value})


def all_together(spec, inputs):
    firsts = {name: values[0] for name, values in _values(spec, inputs).items() if name not in inputs}
    firsts.pop("invariant", None)  # It takes no traced scale.
    return _with(spec, inputs, firsts)


def _values(spec, inputs):
    arguments = spec.signature.arguments
    sizes = {}
    for name in inputs.keys() & arguments.keys():
        sizes |= zip(_axes(arguments[name]), getattr(inputs[name], "shape", ()), strict=False)

    values = {}
    for name, argument in arguments.items():
        if argument.kind == Kind.FLAG:
            values[name] = [not inputs.get(name, False)]
        elif argument.kind == Kind.STATIC:
            matches = [x for ending, x in _STATIC_VALUES.items() if name.endswith(ending)]
            assert matches, f"Add values for {spec.name}'s `{name}` to _STATIC_VALUES."
            values[name] = matches[0]
        elif name not in inputs:
            shape = tuple(sizes[axis] for axis in _axes(argument))
            may_broadcast = [axis.startswith("#") for axis in argument.axes.split()]
            # Each axis that may have size 1 has it in turn, if there are enough of them to change a kernel's layout.
            turns = [axis for axis, may in enumerate(may_broadcast) if may and len(shape) > 2]
            shapes = [shape, *((*shape[:axis], 1, *shape[axis + 1 :]) for axis in turns[-2:])]
            values[name] = [jax.ShapeDtypeStruct(x, _DTYPES[argument.kind]) for x in shapes]
    return values


def _axes(argument):
    names = (axis.lstrip("#*") for axis in argument.axes.split())
    return [_SAME_AXIS.get(name, name) for name in names]


def _with(spec, inputs, options):
    """A flag such as `tied` reverses the axes of another argument."""
    changed = inputs | options
    for name, argument in spec.signature.arguments.items():
        if options.get(argument.reversed_by):
            changed[name] = changed[name].update(shape=changed[name].shape[::-1])
    return changed
