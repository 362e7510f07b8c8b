"""Seeded calls at the sizes of real models, with any policy, dtypes and options."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.core import chips

HIDDEN = (768, 1024, 2048, 2880, 3584, 4096, 5376, 7168, 8192, 12288, 16384)
EXPERT_WIDTHS = (768, 1408, 1536, 2048, 2880, 4096, 14336, 16384)
VOCABULARIES = (32000, 50257, 128256, 151936, 201088, 262144)
TOKENS = (1, 64, 1000, 4096, 32768)
DTYPES = ("bfloat16", "float32", "float16")


def draw(spec, seed):
    """A chip, the op's abstract arguments, those to differentiate, and a description."""
    rng = np.random.default_rng([seed, *spec.name.encode()])

    def pick(choices):
        return choices[rng.integers(len(choices))]

    kv_heads, group = pick((1, 2, 8, 32)), pick((1, 4, 16))
    choices = {
        **dict.fromkeys(("rows", "tokens", "M"), TOKENS),
        **dict.fromkeys(("hidden", "student_hidden", "teacher_hidden"), HIDDEN),
        **dict.fromkeys(("K", "N"), HIDDEN + EXPERT_WIDTHS),
        "D": HIDDEN,
        "F": EXPERT_WIDTHS,
        "experts": (8, 16),
        "chosen": (1, 2, 4),
        "classes": VOCABULARIES,
        "k": (8, 64, 256),
        "groups": (8, 128),
        "batch": (1, 4),
        "length": (512, 4000, 8192, 32768),
        "heads": (kv_heads * group,),
        "kv_heads": (kv_heads,),
        "size": (64, 80, 96, 128, 192, 256),
    }
    own_sizes = zip(*spec.real_shapes, strict=True)
    shape = tuple(pick(choices.get(axis, sizes)) for axis, sizes in zip(spec.axes, own_sizes, strict=True))
    dtypes = [pick(DTYPES)] * len(spec.operands) if rng.random() < 0.7 else [pick(DTYPES) for _ in spec.operands]
    inputs = spec.abstract_inputs(shape)
    inputs |= {name: inputs[name].update(dtype=dtype) for name, dtype in zip(spec.operands, dtypes, strict=True)}
    policy = pick((None, None, *spec.function.policies))
    policy = policy.with_output(jnp.float32) if policy and rng.random() < 0.3 else policy
    options = {name: x for name, x in _options(spec.name, inputs, shape).items() if rng.random() < 0.4}
    wrt = pick((spec.trained, None))
    description = f"{shape} {dtypes} {policy and (policy, policy.output_dtype)} {list(options)} wrt={wrt}"
    # The chips with less VMEM come up twice as often.
    return pick(("v5p", "7x", *chips.TPUS)), inputs | options | {"policy": policy}, wrt, description


def _options(name, inputs, shape):
    """Those that take VMEM."""

    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    if name == "attention":
        batch, length, heads, *_ = shape
        return {
            "bias": floats(1, heads, length, length),
            "mask": jax.ShapeDtypeStruct((batch, 1, length, length), bool),
            "segment_ids": jax.ShapeDtypeStruct((batch, length), jnp.int32),
            "logits_soft_cap": 50.0,
            "local_window_size": 1024,
            "sinks": floats(heads),
        }
    if name == "distillation_loss":
        soft = {"beta": 0.5, "student_soft_cap": 30.0, "teacher_soft_cap": 30.0, "student_bias": floats(shape[-1])}
        return soft | {"labels": jax.ShapeDtypeStruct(shape[:1], jnp.int32), "scratch_bytes": 2**30}
    if "kernel" in inputs and "hidden" in inputs:
        scratch = {} if name == "linear_top_k" else {"scratch_bytes": 2**30}
        return {"soft_cap": 30.0, "bias": floats(inputs["kernel"].shape[1])} | scratch
    return {}
