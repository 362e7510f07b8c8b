"""Compares our Llama's logits with those of `transformers`. It needs that package and PyTorch."""

import sys

import jax
import numpy as np
import torch
import transformers

from examples import kernels, llama, on_policy

TEXT = "A small model can learn from a large one by matching its predictions, token after token."


def main() -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(llama.NAME)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(llama.NAME).float()(tokens).logits.numpy()
    teacher, ours = llama.Llama.load(llama.folder_of(llama.NAME)), kernels.Ours(bf16=False)
    hidden = jax.jit(on_policy.hidden_states, static_argnums=0)(ours, teacher, tokens.numpy())
    difference, size = np.abs(ours.dense(hidden, teacher.embedding.T) - theirs).max(), np.abs(theirs).max()
    print(f"Logits of up to {size:.0f} differ by at most {difference:.1e}.")
    sys.exit(int(not difference < 1e-5 * size))


if __name__ == "__main__":
    main()
