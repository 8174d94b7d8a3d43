"""The models that the benchmarks compare. All share one copy of the weights."""

import copy
import random
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import hf_swa

SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3-8B shape": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "Qwen3-0.6B shape": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "Gemma 2 shape, 4 layers": {
        "model_type": "gemma2",
        "num_hidden_layers": 4,
        "vocab_size": 32000,
    },
    "32 tiny layers": {
        "model_type": "llama",
        **dict.fromkeys(("hidden_size", "intermediate_size"), 64),
        "num_hidden_layers": 32,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 1000,
    },
    "GPT-2 shape": {"model_type": "gpt2", "max_position_embeddings": 1024},
}
TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1000}
TINY_ROTARY = {"intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 16}


def build(name: str, device: str, tiny: bool) -> Any:
    """A Hub model, or random weights in a named shape."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    if name not in SHAPES and not tiny:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    shape = {
        "max_position_embeddings": 2**21,
        **SHAPES.get(name, SHAPES["GPT-2 shape" if "gpt2" in name else "Llama-3-8B shape"]),
    }
    if tiny:
        shape |= TINY if shape["model_type"] == "gpt2" else TINY | TINY_ROTARY
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=dtype).eval()


def roberta(device: str, tiny: bool) -> Any:
    """RoBERTa-base's shape with Longformer's 4,096 positions, and random weights."""
    config = AutoConfig.for_model("roberta", max_position_embeddings=4098, **TINY if tiny else {})
    config.attention_probs_dropout_prob = config.hidden_dropout_prob = 0.0
    torch.manual_seed(0)
    return AutoModel.from_config(config).to(device).eval()


def twin(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def patched(model: Any, window: int, backend: str = "auto", **pattern: Any) -> Any:
    return hf_swa.set_backend(hf_swa.patch(twin(model), window=window, **pattern), backend)


def quarter_of_heads(config: Any) -> dict[int, list[int]]:
    """Every fourth KV head, through all layers: the worst case for depth pruning."""
    heads = config.num_key_value_heads
    layers = range(config.num_hidden_layers)
    return {layer: [head for head in range(heads) if (layer * heads + head) % 4 == 3] for layer in layers}


def random_quarter(config: Any) -> dict[int, list[int]]:
    """As calibration leaves them: layers differ in their full heads, which lie between the others."""
    heads, chosen = config.num_key_value_heads, {}
    count = config.num_hidden_layers * heads
    for number in random.Random(0).sample(range(count), count // 4):
        chosen.setdefault(number // heads, []).append(number % heads)
    return chosen


def native(model: Any, window: int, attention: str = "sdpa") -> Any:
    """Transformers' own sliding window: the Mistral class for Llama, `layer_types` for Qwen."""
    options = {**model.config.to_dict(), "sliding_window": window}
    if model.config.model_type == "llama":
        options["model_type"] = "mistral"
    else:
        options |= {"use_sliding_window": True, "layer_types": ["sliding_attention"] * model.config.num_hidden_layers}
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**options), attn_implementation=attention)
    peer.load_state_dict(model.state_dict(), assign=True)
    peer.model.rotary_emb = model.model.rotary_emb
    return peer.eval()


def longformer(roberta: Any, window: int) -> Any:
    """Transformers' Longformer on a RoBERTa base model's weights, its global projections included."""
    options = {**roberta.config.to_dict(), "model_type": "longformer", "attention_window": window}
    peer = AutoModel.from_config(AutoConfig.for_model(**options), add_pooling_layer=roberta.pooler is not None)
    weights = roberta.state_dict()
    peer.load_state_dict({name: weights[name.replace("_global", "")] for name in peer.state_dict()})
    return peer.to(roberta.device).eval()
