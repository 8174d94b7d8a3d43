"""The path that windowed heads take on a GPU, with a stand-in for the kernel."""

import pytest
import torch

from hf_swa import Pattern

from .engines import PATTERN, VOCAB, assert_exact, differences, engine, generate, kernels_of, load, prompts
from .flash_stand_in import flash_on_the_cpu


@pytest.mark.parametrize(
    ("family", "pattern", "version"),
    [
        ("llama", PATTERN, 3),
        ("gemma2", PATTERN, 2),
        ("smollm3", Pattern(7, 40), 3),
        ("gpt_neox", Pattern(33, 1), 2),
        ("gpt2", Pattern(16, 0), 3),
    ],
)
def test_chunks_prefixes_and_replayed_steps(checkpoint, family, pattern, version):
    texts = prompts(1, 19, 22, 150)
    with flash_on_the_cpu(version), engine(checkpoint(family, pattern), max_num_batched_tokens=21) as llm:
        results = generate(llm, texts, prompt_logprobs=VOCAB) + generate(llm, texts)
        assert kernels_of(llm) == {"FlashWindow"}
    assert results[-1].num_cached_tokens > 0
    assert_exact(results, load(checkpoint(family, pattern)))


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM takes FP8 on a CPU only with AVX-512")
def test_an_fp8_cache(checkpoint):
    with flash_on_the_cpu(3), engine(checkpoint(), dtype="bfloat16", kv_cache_dtype="fp8") as llm:
        results = generate(llm, prompts(100, 200))
    assert (
        differences(results, load(checkpoint())).mean()
        < 0.3 * differences(results, load(checkpoint(pattern=Pattern(20, 0)))).mean()
    )
