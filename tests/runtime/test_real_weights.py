"""A trained model, whose attention has real sinks and outliers. Skipped unless it is in the download cache."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_swa

from ..reference import Reference
from ..tiny import DEVICE, close

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The lighthouse keeper was called Orla Finnegan, and she had lived on the rock for nineteen years. Every evening "
    "she climbed the stairs, trimmed the wick and wrote the weather in a green book. Ships passed far out, and none of "
    "them ever stopped. When the inspector came in spring, he asked for the keeper's name, which was Orla"
)


def test_prefill_and_decoding_equal_the_reference_and_the_sinks_matter(no_grad):
    try:
        stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"run `hf download {NAME}` first")
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    full = {3: [0], 11: [0, 2], 20: [1]}
    reference = Reference(stock, 16, 4, full_heads=full)
    model = hf_swa.patch(stock, window=16, full_heads=full)
    out = model.generate(ids, max_new_tokens=6, prefill_chunk_size=20, return_dict_in_generate=True, output_logits=True)
    expected, plain = reference.logits(out.sequences[0]), model(ids, labels=ids)
    close(plain.logits[0], expected[: ids.shape[1]])
    close(torch.cat(out.logits), expected[ids.shape[1] - 1 : -1])
    assert hf_swa.patch(model, window=16, sinks=0, full_heads=full)(ids, labels=ids).loss > plain.loss + 0.5
