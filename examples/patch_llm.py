"""Generates text with a Hugging Face model, before and after `patch`. Needs `pip install transformers`.

Usage: python examples/patch_llm.py [NAME OR FOLDER]. The default model is a download of 270 MB.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright.torch

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
prompt = tokenizer("The history of the bicycle begins in", return_tensors="pt")


def generate():
    # A first call compiles kernels, or loads them from the cache.
    model.generate(**prompt, max_new_tokens=2, do_sample=False)
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokens[0], time.perf_counter() - start


stock_tokens, stock_seconds = generate()
replaced = tilewright.torch.patch(model)
tokens, seconds = generate()

assert torch.equal(tokens, stock_tokens)
print(tokenizer.decode(tokens))
print(f"{replaced} modules on Tilewright's kernels: the same tokens, {stock_seconds / seconds:.2f}x as fast")
