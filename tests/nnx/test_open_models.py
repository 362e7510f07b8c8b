"""`MixtureOfExperts` against the blocks of `transformers`, on small random weights: outputs and inputs' gradients."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_kernels.nnx import MixtureOfExperts

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.transformers, pytest.mark.slow]
D, F, E, K = 32, 48, 16, 4


def block_of(model, name, config):
    block = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)(config)
    torch.manual_seed(0)
    for x in block.state_dict().values():
        x.normal_(0, 0.3)
    return block.eval(), {name: x.numpy() for name, x in block.state_dict().items()}


def stacked(w):
    gate, up = np.split(w["experts.gate_up_proj"].mT, 2, axis=2)
    return {"router": w["gate.weight"].T, "gate": gate, "up": up, "down": w["experts.down_proj"].mT}


def mixtral():
    config = transformers.MixtralConfig(hidden_size=D, intermediate_size=F, num_local_experts=E, num_experts_per_tok=K)
    block, w = block_of("mixtral", "MixtralSparseMoeBlock", config)
    return block, {}, stacked(w)


def qwen3():
    sizes = {"hidden_size": D, "moe_intermediate_size": F, "num_experts": E, "num_experts_per_tok": K}
    block, w = block_of("qwen3_moe", "Qwen3MoeSparseMoeBlock", transformers.Qwen3MoeConfig(**sizes))
    return block, {"normalize": block.gate.norm_topk_prob}, stacked(w)


def deepseek_v3():
    sizes = {"hidden_size": D, "moe_intermediate_size": F, "n_routed_experts": E, "num_experts_per_tok": K}
    config = transformers.DeepseekV3Config(**sizes, n_group=4, topk_group=2, n_shared_experts=2)
    block, w = block_of("deepseek_v3", "DeepseekV3MoE", config)
    options = {"scores": "sigmoid", "routing_scale": 2.5, "num_groups": 4, "top_groups": 2}
    options |= {"use_selection_bias": True, "shared_features": 2 * F}
    shared = {f"shared_{x}": w[f"shared_experts.{x}_proj.weight"].T[None] for x in ("gate", "up", "down")}
    return block, options, stacked(w) | shared | {"selection_bias": w["gate.e_score_correction_bias"]}


def gpt_oss():
    def clamped(gate, up):
        gate = jnp.minimum(gate, 7)
        return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7, 7) + 1)

    config = transformers.GptOssConfig(hidden_size=D, intermediate_size=F, num_local_experts=E, num_experts_per_tok=K)
    block, w = block_of("gpt_oss", "GptOssMLP", config)
    weights = {"router": w["router.weight"].T, "router_bias": w["router.bias"]}
    for suffix in ("", "_bias"):
        both = w[f"experts.gate_up_proj{suffix}"]
        weights |= {f"gate{suffix}": both[..., ::2], f"up{suffix}": both[..., 1::2]}
        weights[f"down{suffix}"] = w[f"experts.down_proj{suffix}"]
    return block, {"gated_activation": clamped, "use_bias": True, "use_router_bias": True}, weights


@pytest.mark.parametrize("model", [mixtral, qwen3, deepseek_v3, gpt_oss])
def test_it_reproduces(model):
    block, options, weights = model()
    layer = MixtureOfExperts(D, F, E, K, **options, policy=None, rngs=nnx.Rngs(0))
    assert weights.keys() == nnx.state(layer).keys()
    nnx.update(layer, jax.tree.map(jnp.asarray, weights))
    x, d_out = np.random.default_rng(0).normal(0, 2, (2, 3, 20, D)).astype(np.float32)
    out, pull_back = jax.vjp(lambda x: layer(x)[0], x)

    theirs = torch.tensor(x, requires_grad=True)
    expected = block(theirs)
    expected = expected[0] if isinstance(expected, tuple) else expected
    expected.backward(torch.tensor(d_out))
    for got, wanted in ((out, expected.detach().numpy()), (pull_back(d_out)[0], theirs.grad.numpy())):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())
