"""Adapt a model to a window on your own text, measure it, and publish it privately.

usage: python finetune_and_publish.py MODEL TEXT_FILE [you/repository]
"""

import sys

import hf_swa

model, text, *repo = sys.argv[1:]
results = hf_swa.convert(model, out="converted", window=128, full=0.25, data=text)
print("Perplexity:", *(f"{results[side]['perplexity']['value']:.2f} {side}" for side in ("before", "after")))

upload = hf_swa.publish("converted", repo[0] if repo else "you/my-model-swa", dry_run=not repo)
print(upload.url or f"With a repository's name, this would send: {', '.join(upload.files)}")
