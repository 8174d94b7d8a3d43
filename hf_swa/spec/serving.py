"""Which models vLLM serves under a pattern, and how many requests it then holds."""

from typing import NamedTuple

from ..errors import UnsupportedError
from .layers import own_groups, resolve
from .paging import FULL_BLOCKS, WINDOW_BLOCKS, Demand, least_chunk, plan_groups, request_bytes
from .pattern import Pattern
from .ranks import place
from .sizes import KVShape

ARCHITECTURES = {
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "granite": "GraniteForCausalLM",
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
FIXED_SHARDS = {"olmo2"}  # whose norms gather a layer's heads in the order of the ranks
CARD_SHARE = 0.9  # for the weights and the cache; the rest is for activations and graphs
STEPS_IN_FLIGHT = 2  # on a GPU


class Card(NamedTuple):
    """`ranks` GPUs with `memory` bytes each, which share a model's `weights`."""

    memory: float
    ranks: int
    weights: int

    @property
    def room(self) -> float:
        """For the cache, on each."""
        return max(CARD_SHARE * self.memory - self.weights / self.ranks, 0)

    def requests(self, kv: KVShape, model_type: str, pattern: Pattern | None, length: int) -> float:
        """How many of `length` tokens fit at once; without a pattern, for the original model."""
        if model_type not in ARCHITECTURES:
            raise UnsupportedError(f"hf_swa does not serve {model_type} in vLLM; it serves {', '.join(ARCHITECTURES)}")
        layers = resolve(pattern, kv.layers) if pattern else own_groups(kv.layers)
        slots = place(layers, self.ranks, model_type not in FIXED_SHARDS).slots()
        demands = [
            Demand(
                rule,
                [kv.token_bytes(kv.layers[0], heads, None if rule.window else rule.kv_dtype) for heads in sizes],
                WINDOW_BLOCKS if rule.window else FULL_BLOCKS,
            )
            for rule, sizes in slots.items()
        ]
        in_flight = STEPS_IN_FLIGHT * least_chunk(rule.window for rule in slots)
        return self.room / request_bytes(plan_groups(demands, length), length, in_flight)
