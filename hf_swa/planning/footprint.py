"""The memory and the arithmetic that each kind of work takes, from a model's config alone.

The figures for one token count the tensors that Transformers' layers, PEFT and our attention hold at once, rounded
up. `tests/test_memory.py` holds them against measured peaks.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from ..errors import InputError
from ..models.families import FAMILIES, attention_softcap, native_windows
from ..spec.budget import stored_dtype
from ..spec.pattern import NO_SOFTMAX
from .pieces import MLP_TOKENS, ROWS_AT_ONCE, STEP

FLOAT = 4
FOUR_BITS = 0.5 + FLOAT / 64  # with a scale for each block
LARGEST_BATCH = 256


def with_slack(count: float) -> int:
    """For what an allocator cannot reuse, and for the libraries' kernels and workspaces."""
    return int(1.1 * count) + 2**29


class Footprint:
    """Bytes are those above `weights`, and without slack."""

    def __init__(self, config: Any, dtype: torch.dtype, in_4bit: bool = False) -> None:
        try:
            with torch.device("meta"):
                self.model = model = AutoModelForCausalLM.from_config(
                    copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False
                )
        except ValueError as error:
            raise InputError(f"cannot build a causal language model of type {config.model_type}") from error
        self.config = text = config.get_text_config()
        self.item, self.stored_item = dtype.itemsize, stored_dtype(config).itemsize

        def size(*names: str, default: int = 0) -> int:
            return next((x for name in names if isinstance(x := getattr(text, name, None), int) and x), default)

        self.vocabulary, self.width = model.get_input_embeddings().weight.shape
        self.layers, self.heads = size("num_hidden_layers", default=1), size("num_attention_heads", default=1)
        head = size("head_dim", default=self.width // self.heads)
        self.queries, self.keys = self.heads * head, size("num_key_value_heads", default=self.heads) * head
        self.experts = size("num_experts_per_tok")
        inner = size("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * self.width)
        self.inner = max(self.experts, 1) * inner + size("shared_expert_intermediate_size")
        self.recurrent = size("linear_num_value_heads") * size("linear_value_head_dim")
        self.windows: list[Any] = native_windows(text) if text.model_type in FAMILIES else [None] * self.layers
        self.state = self.windows.count(NO_SOFTMAX) * self.recurrent * size("linear_key_head_dim") * FLOAT
        self.is_eager = bool(attention_softcap(text)) or not model._supports_sdpa
        self.matrices = {
            name: module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            for name, module in model.base_model.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
        }
        dense, total = sum(a * b for a, b in self.matrices.values()), sum(p.numel() for p in model.parameters())
        self.stacked = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3)
        self.active = dense + self.stacked * self.experts // size("num_experts", "num_local_experts", default=1)
        self.largest = max((a * b for a, b in self.matrices.values()), default=0)
        packed = dense if in_4bit or getattr(config, "quantization_config", None) else 0
        self.weights = int((total - packed) * self.item + packed * FOUR_BITS)
        self.unpacked = 2 * self.largest * self.item * bool(packed)  # a 4-bit matrix is unpacked to multiply by it

    def operations(self, length: int) -> float:
        """Of one forward pass with full attention, without the head."""
        pairs = sum(min(window or length, length / 2) for window in self.windows if window != NO_SOFTMAX)
        return length * (2 * self.active + 4 * self.queries * pairs)

    def cache(self, length: int) -> int:
        """A stock sliding layer holds on to all that its last call wrote, so it counts as a full one."""
        return 2 * self.keys * self.item * length * (self.layers - self.windows.count(NO_SOFTMAX)) + self.state

    @property
    def _mlp(self) -> int:
        """What a token's MLP keeps. GPT-2 spells its activation out in several operators."""
        gathered = self.experts * self.width * (3 * self.item + 2)
        return (4 if self.config.model_type == "gpt2" else 3) * self.inner * self.item + gathered

    def _pass(self, tokens: int, length: int, masked: bool) -> int:
        """A stock model without gradients, on `tokens` that see up to `length`."""
        each = self._mlp + self.item * (4 * self.width + 2 * self.queries + 2 * self.keys)
        each += 12 * self.experts * self.width + 96 * self.recurrent
        pair = 12 * self.heads if self.is_eager else 2 + self.item if masked else 0
        repeated = 2 * self.queries * self.item * length  # the keys and values, once for each query head
        return tokens * (each + pair * length) + repeated + self.unpacked

    def _logits(self, rows: int, copies: int = 1, item: int | None = None) -> int:
        return rows * self.vocabulary * copies * (item or self.item)

    def sampling(self, batch: int, length: int) -> int:
        row = self.cache(length) + self.cache(length) // self.layers + self._pass(32, length, True) - self.unpacked
        return batch * (row + self._logits(1, 6, FLOAT)) + self.unpacked

    def sampling_batch(self, count: int, length: int, room: float) -> int:
        """The documents to write at once: in as few even batches as fit."""
        sizes = (-(-count // batches) for batches in range(-(-count // LARGEST_BATCH), count))
        return next((size for size in sizes if with_slack(self.sampling(size, length)) <= room), 1)

    def _backward(self, length: int, mode: str, extra: int) -> int:
        """`extra` is what a token keeps in each layer besides the model's own tensors."""
        layer = next(
            (m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer) and hasattr(m, "self_attn")),
            None,
        )
        names = [name for name, _ in layer.named_modules() if name.endswith("norm")] if layer else ["", ""]
        widths = {"self_attn.q_norm": self.queries, "self_attn.k_norm": self.keys}
        attention = (2 * self.item + 12) * self.queries + 4 * self.item * self.keys + 160 * self.recurrent
        kept = FLOAT * sum(widths.get(name, self.width) for name in names) + attention + extra
        mlp_tokens = min(length, MLP_TOKENS) if mode == "offload" else length
        one_layer = length * kept + mlp_tokens * self._mlp
        gradients = length * (8 + 4 * self.item) * self.width + mlp_tokens * self._mlp
        loss = self._logits(min(length, ROWS_AT_ONCE), 6, FLOAT)
        outputs = length * self.width * (4 * self.item + 2 * FLOAT) + self.unpacked
        if mode == "keep":
            return outputs + self.layers * one_layer + max(gradients, loss)
        return outputs + self.layer_inputs(length) * (mode == "recompute") + max(one_layer + gradients, loss)

    def layer_inputs(self, length: int) -> int:
        return self.layers * length * self.width * self.item

    def calibration(self, length: int, mode: str) -> int:
        return self._backward(length, mode, 2 * FLOAT * self.queries)

    def _adapted(self, targets: list[str] | None) -> list[Any]:
        """The outputs and inputs of each matrix with an adapter."""
        ends = tuple(f".{name}" for name in targets or FAMILIES[self.config.model_type].lora_targets)
        return [shape for name, shape in self.matrices.items() if name.endswith(ends)]

    def adapter(self, rank: int, targets: list[str] | None) -> int:
        return FLOAT * rank * sum(map(sum, self._adapted(targets)))

    def training(self, length: int, mode: str, rank: int, targets: list[str] | None) -> int:
        """The adapter has a gradient, two moments and the optimizer's scratch copy, and takes its inputs as float32."""
        layers = self.layers - self.windows.count(NO_SOFTMAX)
        inputs = FLOAT * sum(width + rank for _, width in self._adapted(targets)) // layers
        return 5 * self.adapter(rank, targets) + self._backward(length, mode, inputs)

    def merging(self, rank: int, targets: list[str] | None) -> int:
        """On the host. Weights that stay as they are stored are mapped from their files, and take no room."""
        changed = sum(a * b for a, b in self._adapted(targets)) + self.stacked
        return changed * self.stored_item + 4 * FLOAT * self.largest + 2 * self.adapter(rank, targets)

    def grid(self, length: int) -> int:
        """A text is read in one call. Questions that share its start each go on from a fork of that cache."""
        whole = self.cache(length) + self._pass(min(length, STEP) if self.is_eager else length, length, False)
        return max(whole, 3 * self.cache(length) + self._pass(min(length, STEP), length, True))

    def stream(self, length: int, chunk: int) -> int:
        chunk, copies = min(chunk, length), 3 if getattr(self.config, "final_logit_softcapping", None) else 1
        logits = self._logits(chunk, copies) + self._logits(min(chunk, ROWS_AT_ONCE), 2, FLOAT)
        return self.cache(length) + self.cache(length) // self.layers + max(self._pass(chunk, length, True), logits)

    def harness(self, batch: int, length: int) -> int:
        """lm-eval holds a batch's logits and log-probabilities, and those of the batch before."""
        before, passing = self._logits(length), self._pass(length, length, batch > 1 or any(self.windows))
        return batch * (before + max(self.cache(length) + max(passing, before), 2 * before))
