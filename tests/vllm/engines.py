"""Tiny checkpoints in real vLLM, and how far its log-probabilities are from Transformers'."""

import contextlib
import gc
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import hf_swa

from ..tiny import VOCAB, tiny, tokens

# A layer with interleaved heads, one all full, one all windowed, and one with a run of each.
PATTERN = hf_swa.Pattern(20, 3, {0: [0, 2], 1: [0, 1, 2, 3], 3: [3]})
SIZES = {"hidden_size": 256, "head_dim": 32, "num_attention_heads": 8, "intermediate_size": 64}
OWN_SIZES = {
    "gpt2": {"n_embd": 128},
    "gpt_neox": {"hidden_size": 128, "intermediate_size": 64},
    "gemma3_text": SIZES | {"sliding_window": 45, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma2": SIZES | {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"] * 2},
    "mistral": SIZES | {"sliding_window": 50},
    "ministral": SIZES | {"sliding_window": 50},
    "phi3": SIZES | {"sliding_window": None},
    "smollm3": SIZES | {"no_rope_layers": [1, 1, 0, 1]},
    "qwen2_moe": SIZES | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "qwen3_moe": SIZES | {"moe_intermediate_size": 64},
}
TOLERANCE = 1e-3


def stock_model(family, **config):
    common = {"num_hidden_layers": 4, "initializer_range": 0.1, "max_position_embeddings": 512}
    return tiny(family, **common | OWN_SIZES.get(family, SIZES) | config).cpu()


def save_checkpoint(folder, family="llama", pattern=None, **config):
    hf_swa.patch(stock_model(family, **config), pattern=pattern or PATTERN).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def engine(folder, **options):
    defaults = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_logprobs": VOCAB}
    defaults |= {"kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.2, "max_num_seqs": 16}
    with (
        # This would change Transformers' class, after which this process could not build the reference.
        mock.patch("vllm.model_executor.models.transformers.base.Base._decorate_for_torch_compile"),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()),
    ):
        llm = LLM(str(folder), **defaults | {"max_num_batched_tokens": 512} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()
        gc.freeze()


def in_other_processes(monkeypatch):
    """As users run it."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def kernels_of(llm):
    """The names of those that serve its windowed heads."""
    slots = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {type(slot.impl.kernel).__name__ for slot in slots if getattr(slot, "sliding_window", None)}


def prompts(*lengths, seed=0):
    return [tokens(length, seed=seed + number).tolist() for number, length in enumerate(lengths)]


def generate(llm, texts, new=30, lora=None, **sampling):
    sampling = SamplingParams(max_tokens=new, logprobs=VOCAB, detokenize=False, seed=0, ignore_eos=True, **sampling)
    return llm.generate([{"prompt_token_ids": ids} for ids in texts], sampling, lora_request=lora, use_tqdm=False)


def save_adapter(model, folder):
    """A LoRA adapter that changes the outputs. Returns the adapted model."""
    torch.manual_seed(1)
    config = LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], init_lora_weights=False)
    adapted = get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


def load(folder, dtype=torch.float32):
    return hf_swa.load(folder, dtype=dtype)


def differences(results, model):
    """Of every token's log-probability, at each generated position and any of the prompt that were asked for."""
    found = []
    for result in results:
        for output in result.outputs:
            ids = [*result.prompt_token_ids, *output.token_ids]
            rows = [*(result.prompt_logprobs or [None])[1:], *output.logprobs]
            served = torch.tensor([[row[token].logprob for token in range(VOCAB)] for row in rows])
            with torch.no_grad():
                expected = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0, -len(rows) :]
            found.append((served - expected.float().log_softmax(-1)).abs())
    return torch.cat(found)


def assert_exact(results, model):
    assert differences(results, model).max() < TOLERANCE
