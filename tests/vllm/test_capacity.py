"""How many requests the cache holds, under vLLM's default chunk size."""

import random

import pytest
import torch
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from hf_swa import Pattern

from .engines import assert_exact, engine, generate, load, prompts, scheduler_of

SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32}


def quarter_full(window, layers, heads):
    full = {}
    for layer, head in random.Random(0).sample(
        [(a, b) for a in range(layers) for b in range(heads)], layers * heads // 4
    ):
        full.setdefault(layer, []).append(head)
    return Pattern(window, 4, full)


def by_arithmetic(pattern, heads, length, item, cache):
    tokens = pattern.num_full_heads * length + (heads - pattern.num_full_heads) * (pattern.window + pattern.sinks)
    return cache / (tokens * 2 * 32 * item)


@pytest.mark.parametrize(("cache_dtype", "item"), [("auto", 2), ("fp8", 1)])
def test_the_heads_of_llama_3_8b_at_128k(checkpoint, cache_dtype, item):
    if cache_dtype == "fp8" and not torch.cpu._is_avx512_supported():
        pytest.skip("vLLM takes FP8 on a CPU only with AVX-512")
    pattern, length, cache = quarter_full(4096, 32, 8), 2**17, 5 * 2**28
    folder = checkpoint(
        "llama", pattern, **SMALL, num_hidden_layers=32, num_key_value_heads=8, max_position_embeddings=length
    )
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache_dtype, "max_num_batched_tokens": None}
    with engine(folder, kv_cache_memory_bytes=cache, **options) as llm:
        held = llm.llm_engine.vllm_config.cache_config.kv_cache_max_concurrency
    assert held > 0.97 * by_arithmetic(pattern, 256, length, item, cache)
    assert held > 3.5 * by_arithmetic(Pattern(length, 0), 256, length, item, cache)


def test_that_many_requests_really_run_at_once(checkpoint):
    pattern, length, cache = quarter_full(128, 6, 4), 2048, 2**26
    folder = checkpoint(
        "llama", pattern, **SMALL, num_hidden_layers=6, num_attention_heads=4, max_position_embeddings=length
    )
    with engine(folder, kv_cache_memory_bytes=cache, max_num_batched_tokens=None, max_num_seqs=64) as llm:
        scheduler, most = scheduler_of(llm), 0
        assert scheduler.most_tokens >= length
        for number, ids in enumerate(prompts(*[length - 80] * 20)):
            sampling = SamplingParams(max_tokens=80, ignore_eos=True, detokenize=False)
            llm.llm_engine.add_request(str(number), {"prompt_token_ids": ids}, sampling)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            most = max(most, sum(request.num_output_tokens > 0 for request in scheduler.running))
    assert most >= 0.9 * by_arithmetic(pattern, 24, length, 4, cache) > 15


@pytest.mark.parametrize("is_async", [False, True])
def test_the_longest_request_runs_in_the_smallest_cache_that_vllm_accepts(checkpoint, monkeypatch, is_async):
    settle = current_platform.check_and_update_config

    def as_on_a_gpu(config):
        settle(config)
        config.scheduler_config.async_scheduling = is_async

    monkeypatch.setattr(current_platform, "check_and_update_config", as_on_a_gpu)
    with engine(checkpoint(), max_model_len=-1, kv_cache_memory_bytes=2**20) as llm:
        assert isinstance(scheduler_of(llm), AsyncScheduler) == is_async
        length = llm.model_config.max_model_len
        results = generate(llm, prompts(length - 5, length - 5), new=5)
    assert 100 < length < 512
    assert_exact(results, load(checkpoint()))
