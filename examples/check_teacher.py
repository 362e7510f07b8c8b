"""Compares our GPT-2's logits with those of `transformers`. It needs that package and PyTorch."""

import sys

import numpy as np
import torch
import transformers

from examples import gpt2

TEXT = "A small model can learn from a large one by matching its predictions, token after token."


def main() -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(gpt2.NAME)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2.NAME)(tokens).logits.numpy()
    teacher = gpt2.GPT2.download()
    ours = np.asarray(teacher.logits(teacher.hidden(tokens.numpy())))
    difference, size = np.abs(ours - theirs).max(), np.abs(theirs).max()
    print(f"Logits of up to {size:.0f} differ by at most {difference:.1e}.")
    sys.exit(int(not difference < 1e-5 * size))


if __name__ == "__main__":
    main()
