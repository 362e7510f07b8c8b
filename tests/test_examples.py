"""The distillation example, offline, with a tiny random model."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import pallas_kernels as pk
from examples import distil, kernels, llama, on_policy
from examples.rms_norm import spec as rms_norm
from tests.helpers import check, training_step

CONFIG = {"model_type": "llama", "tie_word_embeddings": True, "num_hidden_layers": 3, "num_attention_heads": 4}
CONFIG |= {"hidden_size": 32, "rope_theta": 1e4, "rms_norm_eps": 1e-5}


@pytest.fixture
def folder(tmp_path):
    layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,), "mlp.down_proj": (32, 48)}
    layer |= {f"self_attn.{x}_proj": (rows, 32) for x, rows in zip("qkvo", (32, 16, 16, 32), strict=True)}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32)}
    shapes = {"embed_tokens": (50, 32), "norm": (32,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(3) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.normal(len(x) == 1, 0.2, x).astype(np.float32) for name, x in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_the_sampler_has_the_trainers_bits_and_the_loss_falls(folder, bf16):
    teacher = llama.Llama.load(llama.folder_of(str(folder)))
    problem = distil.student_of(teacher, 2), teacher, np.arange(20, dtype=np.int32).reshape(1, 4, 5), 14
    ours = list(on_policy.train(kernels.Ours(bf16), *problem, steps=40, rate=1e-2))
    assert not any(step.mismatch.any() for step in ours) and ours[-1].kl < 0.7 * ours[0].kl
    if not bf16:
        (plain,) = on_policy.train(kernels.PlainJax(bf16), *problem, steps=1, rate=1e-2)
        assert 0 < np.abs(plain.mismatch).max() < 1e-4 and plain.kl == pytest.approx(ours[0].kl, rel=1e-4)
        distil.plot({"ours": ours, "plain": [plain]}, folder / "loss.png")
        assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_of_another_kind_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"rope_scaling": {"rope_type": "llama3"}}))
    with pytest.raises(ValueError, match="whose rope_type is 'default', got 'llama3'"):
        llama.Llama.load(folder)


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
