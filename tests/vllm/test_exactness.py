"""vLLM against `hf_swa.load`, in float32 unless stated."""

import dataclasses

import pytest
import torch
from vllm.lora.request import LoRARequest

from hf_swa import Pattern
from hf_swa.spec.serving import ARCHITECTURES

from .engines import (
    PATTERN,
    VOCAB,
    assert_exact,
    differences,
    engine,
    generate,
    kernels_of,
    load,
    prompts,
    save_adapter,
    scheduler_of,
    stock_model,
)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_family_in_a_batch_with_chunked_prompts(checkpoint, family):
    with engine(checkpoint(family), max_num_batched_tokens=48) as llm:
        results = generate(llm, prompts(1, 19, 22, 23, 150), prompt_logprobs=VOCAB)
    assert_exact(results, load(checkpoint(family)))


def test_the_reference_would_show_one_sink_fewer(checkpoint):
    with engine(checkpoint(pattern=dataclasses.replace(PATTERN, sinks=2))) as llm:
        results = generate(llm, prompts(60))
    assert differences(results, load(checkpoint())).max() > 0.1


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "mistral"])
def test_a_family_with_a_class_in_vllm_through_its_transformers_back_end(checkpoint, family):
    with engine(checkpoint(family), model_impl="transformers") as llm:
        assert llm.model_config.using_transformers_backend()
        results = generate(llm, prompts(5, 90))
    assert_exact(results, load(checkpoint(family)))


@pytest.mark.parametrize("kernel", ["CpuWindow", "PortableWindow"])
@pytest.mark.parametrize(
    ("family", "window", "sinks", "full"),
    [("gpt2", 2, 0, {}), ("gemma2", 16, 1, {2: [1]}), ("gpt_neox", 7, 40, {2: [1]}), ("llama", 33, 32, {})],
)
def test_any_window_and_sinks_with_a_prefix_cache(checkpoint, monkeypatch, kernel, family, window, sinks, full):
    monkeypatch.setattr("hf_swa.vllm.slots.WINDOW_BLOCKS", [32 if kernel == "CpuWindow" else 16])
    folder, (shared, *ends) = checkpoint(family, Pattern(window, sinks, full)), prompts(270, 9, 40, 1)
    with engine(folder, max_num_batched_tokens=100) as llm:
        assert kernels_of(llm) == {kernel}
        results = generate(llm, [shared[:3], shared[: window + sinks], shared[::-1]], new=50)
        results += [generate(llm, [shared + end])[0] for end in [*ends, ends[0]]]
    assert results[-1].num_cached_tokens >= 160
    assert_exact(results, load(folder))


def test_a_prefix_whose_sinks_were_evicted_is_computed_again(checkpoint):
    (text,) = prompts(200)
    with engine(checkpoint()) as llm:
        results = generate(llm, [text]) + generate(llm, [text])
        cache = scheduler_of(llm).kv_cache_manager
        hits = cache.coordinator.find_longest_cache_hit(hashes_of(llm, text), 199)[0]
        windowed = [blocks for blocks in hits if blocks[1].is_null]
        cache.block_pool.evict_blocks({windowed[0][0].block_id})
        results += generate(llm, [text])
    assert [result.num_cached_tokens > 0 for result in results] == [False, True, False]
    assert_exact(results, load(checkpoint()))


def hashes_of(llm, text):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    hasher = llm.llm_engine.engine_core.engine_core.request_block_hasher
    return Request("probe", text, SamplingParams(), None, block_hasher=hasher).block_hashes


def test_several_samples_of_a_prompt_with_preemption(checkpoint):
    with engine(checkpoint(), kv_cache_memory_bytes=3 * 2**20, max_model_len=400, disable_log_stats=False) as llm:
        pool = scheduler_of(llm).kv_cache_manager.block_pool
        free = pool.get_num_free_blocks()
        results = generate(llm, prompts(130, 30, 70), new=200, n=3)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        assert counts["vllm:num_preemptions"] > 0
        assert pool.get_num_free_blocks() == free
    assert len({tuple(output.token_ids) for output in results[0].outputs}) == 3
    assert_exact(results, load(checkpoint()))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_lora_adapter_beside_the_plain_model(checkpoint, tmp_path, family):
    adapted = save_adapter(load(checkpoint(family)), tmp_path)
    with engine(checkpoint(family), enable_lora=True, lora_dtype="auto") as llm:
        results = generate(llm, prompts(90) * 2, lora=[LoRARequest("one", 1, str(tmp_path)), None])
    assert_exact(results[:1], adapted)
    assert_exact(results[1:], load(checkpoint(family)))
    assert differences(results[1:], adapted).max() > 0.1


def test_bfloat16_is_as_close_as_in_stock_vllm(checkpoint, tmp_path):
    stock_model("llama").save_pretrained(tmp_path)
    errors = []
    for folder, model in (checkpoint(), load(checkpoint(), torch.bfloat16)), (tmp_path, load_stock(tmp_path)):
        with engine(folder, dtype="bfloat16") as llm:
            errors.append(differences(generate(llm, prompts(100, 200, 300), new=60), model).mean())
    assert errors[0] < 1.25 * errors[1]


def load_stock(folder):
    return type(stock_model("llama")).from_pretrained(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize("kv_dtype", ["int4", "int8", "fp8"])
def test_the_checkpoints_rounding(checkpoint, kv_dtype):
    """A value on the edge between two codes may fall either way, so the typical token is compared."""
    folder = checkpoint(pattern=dataclasses.replace(PATTERN, kv_dtype=kv_dtype))
    with engine(folder) as llm:
        results = generate(llm, prompts(*[25] * 8), new=10)
    assert differences(results, load(folder)).median() < 1e-4
    assert differences(results, load(checkpoint())).median() > 1e-3
