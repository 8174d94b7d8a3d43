"""Chat without end in constant memory. The system prompt is pinned, so it never leaves the cache."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hf_swa

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
hf_swa.patch(model, window=256)
system = [{"role": "system", "content": "You are Pip, a lighthouse keeper. Answer in one sentence."}]
opening = tokenizer.apply_chat_template(system, tokenize=False)


def encode(text: str) -> torch.Tensor:
    return tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids


ids, cache = encode(opening), DynamicCache()
pinned = ids.shape[1]
print("Type a message, or Ctrl-D to stop.")
for line in sys.stdin:
    turn = [*system, {"role": "user", "content": line.strip()}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True).removeprefix(opening)
    ids = torch.cat([ids, encode(text)], 1)
    masks = {"attention_mask": torch.ones_like(ids), "global_attention_mask": torch.arange(ids.shape[1])[None] < pinned}
    start, ids = ids.shape[1], model.generate(ids, **masks, past_key_values=cache, max_new_tokens=60)
    print(tokenizer.decode(ids[0, start:], skip_special_tokens=True).strip())
    print(f"[{ids.shape[1]} tokens so far; the cache takes {cache.nbytes:,} bytes]")
