"""The distillation example, offline, with a tiny random teacher."""

import jax
import numpy as np
import pytest
from flax import nnx

import pallas_kernels as pk
from examples import distil, student
from examples.gpt2 import GPT2
from examples.rms_norm import spec as rms_norm
from tests.helpers import check, training_step


def tiny_teacher(classes=50, size=16):
    shapes = {"wte.weight": (classes, size), "wpe.weight": (8, size)}
    shapes |= {f"{name}.{part}": (size,) for name in ("h.0.ln_1", "h.0.ln_2", "ln_f") for part in ("weight", "bias")}
    for name, width in (("attn.c_attn", 3 * size), ("attn.c_proj", size), ("mlp.c_fc", size), ("mlp.c_proj", size)):
        shapes |= {f"h.0.{name}.weight": (size, width), f"h.0.{name}.bias": (width,)}
    rng = np.random.default_rng(0)
    return GPT2(
        jax.device_put({name: 0.6 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}), 2
    )


@pytest.mark.slow
def test_the_loss_falls_and_matches_the_twin(tmp_path):
    teacher, key = tiny_teacher(), jax.random.key(0)
    tokens = teacher.sample(key, 4, 8)
    hidden = teacher.hidden(tokens)
    # Sampling through the cache drew from the distributions that a whole pass gives.
    np.testing.assert_array_equal(
        tokens[:, 6], jax.random.categorical(jax.random.fold_in(key, 5), teacher.logits(hidden[:, 5]))
    )
    model = student.Student(50, 8, 16, 1, None, nnx.Rngs(0))
    ours, twin = (
        distil.train(loss, model, [(tokens, hidden)], teacher, 60, "") for loss in (student.loss, student.twin_loss)
    )
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, twin, rtol=1e-3)
    distil.plot({"ours": ours, "twin": twin}, tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_text_as_people_save_it(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("\ufeffcafé\r\nbar".encode())
    assert distil.read_text(path) == "café\nbar"
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        path.write_bytes("a café".encode(encoding))
        with pytest.raises(ValueError, match="save it as UTF-8"):
            distil.read_text(path)


@pytest.mark.parametrize("implementation", ["interpret", "xla"])
def test_the_example_op_matches_its_reference(implementation):
    (spec,) = rms_norm.SPECS
    check(spec, spec.inputs(), implementation=implementation, config=spec.small_config)
    assert pk.preflight(*training_step(spec, spec.abstract_inputs()), on="v5p").ok
