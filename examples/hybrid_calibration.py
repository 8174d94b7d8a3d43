"""Find the KV heads that need full attention once, then choose a pattern for any budget from the same scores."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_swa

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)

quarter = hf_swa.calibrate(model, tokenizer, window=128, full=0.25, save_scores="scores.json")
half = hf_swa.calibrate(model, tokenizer, window=128, full=0.5, scores="scores.json")

for pattern in (quarter, half):
    facts = hf_swa.inspect(name, pattern=pattern)
    share = facts["after"]["kv_bytes"] / facts["before"]["kv_bytes"]
    print(f"{pattern.num_full_heads} full heads: {share:.0%} of the cache at {facts['length']:,} tokens")

hf_swa.patch(model, quarter).save_pretrained("hybrid")
tokenizer.save_pretrained("hybrid")
