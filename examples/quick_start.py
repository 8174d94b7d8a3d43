"""Patch a model, generate past the window, and compare its cache with the original's."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_swa

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
inputs = tokenizer("The river runs to the sea. " * 20, return_tensors="pt")

with torch.no_grad():
    before = sum(layer.keys.nbytes + layer.values.nbytes for layer in model(**inputs).past_key_values.layers)

hf_swa.patch(model, window=32)
out = model.generate(**inputs, max_new_tokens=20, return_dict_in_generate=True)
print(tokenizer.decode(out.sequences[0, -20:]))
print(f"The cache takes {out.past_key_values.nbytes / before:.0%} of the original's memory.")
