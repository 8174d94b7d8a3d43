"""`vllm serve` as users start it: with no flag of ours, and compiled."""

import json

import torch

from eval import serving as benchmark
from eval.servers import serving

from ..tiny import tiny_tokenizer
from .engines import TOLERANCE, in_other_processes, load


def test_a_chat_request_is_answered_exactly_and_the_benchmark_runs(checkpoint, monkeypatch):
    in_other_processes(monkeypatch)
    tokenizer = tiny_tokenizer(chat=True)
    folder = checkpoint(vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    messages = [{"role": "user", "content": "What is the sun doing over the wide river, and since when?"}]
    with serving(folder, "--dtype", "float32", "--kv-cache-memory-bytes", str(3 * 2**20)) as server:
        options = {"max_tokens": 40, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
        reply = json.load(server.post("/v1/chat/completions", messages=messages, **options))
        figures = benchmark.long_prompts(server, 6, 500, 100)
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    ids = torch.tensor(prompt + choice["token_ids"])
    expected = load(folder)(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
    assert (torch.tensor([x["logprob"] for x in choice["logprobs"]["content"]]) - expected).abs().max() < TOLERANCE
    assert 1 < figures["held"] < 6
