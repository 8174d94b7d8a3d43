"""Tiny random models with large weights, so that a wrong key changes the logits visibly."""

import copy
import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import hf_swa

from .reference import Reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 97
ROTARY = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA = {**ROTARY, "head_dim": 16, "query_pre_attn_scalar": 20}
SLIDING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LINEAR = {
    **ROTARY,
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "partial_rotary_factor": 0.5},
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 16}
FIXTURES = {
    "gemma": {**ROTARY, "head_dim": 16},
    "gemma2": {**GEMMA, **SLIDING, "sliding_window": 3, "attn_logit_softcapping": 5.0},
    "gemma3_text": {**GEMMA, **SLIDING, "sliding_window": 9},
    "gpt2": {"n_embd": 32, "n_head": 4, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gpt_neox": {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4},
    "granite": {**ROTARY, "attention_multiplier": 0.2, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "llama": ROTARY,
    "ministral": {**ROTARY, "head_dim": 8},
    "mistral": ROTARY,
    "mixtral": {**ROTARY, "num_local_experts": 4},
    "olmo2": ROTARY,
    "phi3": {**ROTARY, "partial_rotary_factor": 0.75, "sliding_window": 11},
    "qwen2": ROTARY,
    "qwen2_moe": {**ROTARY, **SHARED_EXPERT},
    "qwen3": {**ROTARY, "head_dim": 16},
    "qwen3_5_moe_text": {**LINEAR, **SHARED_EXPERT},
    "qwen3_5_text": LINEAR,
    "qwen3_moe": {**ROTARY, **EXPERTS},
    "qwen3_next": {**LINEAR, **SHARED_EXPERT},
    "smollm3": {**ROTARY, "no_rope_layers": [1, 1, 0]},
}
ENCODERS = ("bert", "roberta", "xlm-roberta")
NATIVE = {"gemma2": {0: 3, 2: 3}, "gemma3_text": {0: 9, 2: 9}, "phi3": dict.fromkeys(range(3), 11)}
HYBRID = {"full_layers": [1], "full_heads": {0: [0, 1, 3], 2: [2]}}


def tiny(family="llama", seed=0, **overrides):
    options = {
        "vocab_size": VOCAB,
        "num_hidden_layers": 3,
        "max_position_embeddings": 2048,
        "initializer_range": 0.5,
        "bos_token_id": 1,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **copy.deepcopy({**options, **FIXTURES[family], **overrides}))
    return AutoModelForCausalLM.from_config(config).eval().to(DEVICE)


stock = functools.cache(tiny)


def tiny_tokenizer(chat=False):
    """Bytes and a few whole words, with a BOS token in front."""
    vocab = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("Ġ", letter) for letter in "tawiosb"] + [("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("Ġi", "s")]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab + [a + b for a, b in merges])}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template if chat else None,
    )


def save_tiny(folder, family="llama", **options):
    tokenizer = tiny_tokenizer(chat=True)
    config = {"vocab_size": len(tokenizer), "initializer_range": 0.1, "max_position_embeddings": 512, **options}
    tiny(family, **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def pair(family="llama", window=4, sinks=2, config=None, **full):
    """A patched model, and the dense reference on the same weights."""
    model = tiny(family, **config) if config else copy.deepcopy(stock(family))
    reference = Reference(model, window, sinks, **full, native=NATIVE.get(family))
    return hf_swa.patch(model, window=window, sinks=sinks, **full), reference


def tokens(*shape, seed=0):
    return torch.randint(2, VOCAB, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def left_padded(lengths, seed=0):
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long().to(DEVICE)
    return tokens(len(lengths), width, seed=seed) * mask, mask


def close(actual, expected, tolerance=2e-3):
    """Logits are about 10 in size, and a wrong key moves them by about 1."""
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
