"""The memory and the arithmetic that each kind of work takes, from a model's config alone.

The figures for one token count the tensors that Transformers' layers, PEFT and our attention hold at once, rounded
up. `tests/planning/test_memory.py` holds them against measured peaks.
"""

import copy
import functools
from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from ..errors import InputError
from ..models.inspection import find_spec
from ..models.parts import auto_class
from ..models.spec import ModelSpec
from ..spec.layers import LayerSpec
from ..spec.sizes import KVShape
from .pieces import MLP_TOKENS, ROWS_AT_ONCE, STEP

FLOAT = 4
FOUR_BITS = 0.5 + FLOAT / 64  # with a scale for each block
LARGEST_BATCH = 256


def with_slack(count: float) -> int:
    """For what an allocator cannot reuse, and for the libraries' kernels and workspaces."""
    return int(1.1 * count) + 2**29


def stored_dtype(config: Any) -> torch.dtype:
    """`save_pretrained` leaves only its name in a model's config."""
    return getattr(torch, str(config.dtype or config.get_text_config().dtype or "float32").removeprefix("torch."))


def kv_shape(spec: ModelSpec, config: Any) -> KVShape:
    return KVShape(spec.layers, stored_dtype(config).itemsize)


class Footprint:
    """Bytes are those above `weights`, and without slack."""

    def __init__(self, config: Any, dtype: torch.dtype, in_4bit: bool = False) -> None:
        try:
            with torch.device("meta"):
                self.model = model = auto_class(config).from_config(
                    copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False
                )
        except ValueError as error:
            raise InputError(f"cannot build a causal language model of type {config.model_type}") from error
        text, spec = config.get_text_config(), find_spec(config)
        self.config, self.decoder = text, spec.decoder_of(model) if spec else model.base_model
        self.item, self.stored_item = dtype.itemsize, stored_dtype(config).itemsize

        by_layer = text.per_layer_config if text.is_heterogeneous else [text]

        def size(*names: str, default: int = 0) -> int:
            """The first of these that the config has, for the layer where it is largest."""
            found: Any = ([getattr(each, name, None) for each in by_layer] for name in names)
            return next((max(xs) for xs in found if all(isinstance(x, int) for x in xs) and max(xs)), default)

        self.vocabulary, self.width = model.get_input_embeddings().weight.shape
        if spec:
            layers = spec.layers
        else:  # a model that is only evaluated
            heads = size("num_attention_heads", default=1)
            head, kv_heads = size("head_dim", default=self.width // heads), size("num_key_value_heads", default=heads)
            layers = (LayerSpec(None, heads, kv_heads, head, head),) * size("num_hidden_layers", default=1)
        self.layers, self.attending = len(layers), [layer for layer in layers if layer.attends]
        self.lora_targets = spec.lora_targets if spec else ()
        self.heads = max(x.heads for x in layers)
        self.queries, self.keys = (
            max(x.heads * x.key_width for x in layers),
            max(x.kv_heads * x.key_width for x in layers),
        )
        self.experts = size("num_experts_per_tok", "top_k_experts")
        inner = size("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * self.width)
        self.inner = (max(self.experts, 1) + size("use_double_wide_mlp")) * inner + size(
            "shared_expert_intermediate_size"
        )
        self.per_layer = self.layers * size("hidden_size_per_layer_input")
        self.recurrent = size("linear_num_value_heads") * size("linear_value_head_dim")
        self.state = (self.layers - len(self.attending)) * self.recurrent * size("linear_key_head_dim") * FLOAT
        self.is_eager = bool(spec and spec.has_softcap) or not model._supports_sdpa
        linear = [(name, x) for name, x in model.base_model.named_modules() if isinstance(x, nn.Linear | Conv1D)]
        in_decoder = set(self.decoder.modules())  # the towers of a multimodal model take room, and never run
        self.matrices = {
            name: x.weight.shape[:: -1 if isinstance(x, Conv1D) else 1] for name, x in linear if x in in_decoder
        }
        dense, total = sum(a * b for a, b in self.matrices.values()), sum(p.numel() for p in model.parameters())
        self.stacked = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3)
        self.active = dense + self.stacked * self.experts // size(
            "num_experts", "num_local_experts", "n_routed_experts", default=1
        )
        self.largest = max((a * b for a, b in self.matrices.values()), default=0)
        packed = (
            sum(x.weight.numel() for _, x in linear) if in_4bit or getattr(config, "quantization_config", None) else 0
        )
        self.weights = int((total - packed) * self.item + packed * FOUR_BITS)
        self.unpacked = 2 * self.largest * self.item * bool(packed)  # a 4-bit matrix is unpacked to multiply by it

    def operations(self, length: int) -> float:
        """Of one forward pass with full attention, without the head."""
        pairs = sum(
            min(x.window or length, length / 2) * x.heads * (x.key_width + x.value_width) for x in self.attending
        )
        return 2 * length * (self.active + pairs)

    def cache(self, length: int) -> int:
        """A stock sliding layer holds on to all that its last call wrote, so it counts as a full one."""
        numbers = sum(x.kv_heads * (x.key_width + x.value_width) for x in self.attending if x.stores)
        return numbers * self.item * length + self.state

    @functools.cached_property
    def _mlp(self) -> int:
        """What a token's MLP keeps. GPT-2's activation is spelt out in several operators."""
        gathered = self.experts * self.width * (3 * self.item + 2)
        is_spelt_out = any(isinstance(module, NewGELUActivation) for module in self.decoder.modules())
        return (3 + is_spelt_out) * self.inner * self.item + gathered

    def _pass(self, tokens: int, length: int, masked: bool) -> int:
        """A stock model without gradients, on `tokens` that see up to `length`."""
        each = self._mlp + self.item * (4 * self.width + 4 * self.per_layer + 2 * self.queries + 2 * self.keys)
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
            (
                m
                for m in self.decoder.modules()
                if isinstance(m, GradientCheckpointingLayer) and hasattr(m, "self_attn")
            ),
            None,
        )
        names = [name for name, _ in layer.named_modules() if name.endswith("norm")] if layer else ["", ""]
        widths = {"self_attn.q_norm": self.queries, "self_attn.k_norm": self.keys}
        attention = (2 * self.item + 12) * self.queries + 4 * self.item * self.keys + 160 * self.recurrent
        kept = FLOAT * sum(widths.get(name, self.width) for name in names) + attention + extra
        mlp_tokens = min(length, MLP_TOKENS) if mode == "offload" and (not layer or hasattr(layer, "mlp")) else length
        one_layer = length * kept + mlp_tokens * self._mlp
        gradients = length * (8 + 4 * self.item) * self.width + mlp_tokens * self._mlp
        loss = self._logits(min(length, ROWS_AT_ONCE), 6, FLOAT)
        outputs = length * (self.width + self.per_layer) * (4 * self.item + 2 * FLOAT) + self.unpacked
        if mode == "keep":
            return outputs + self.layers * one_layer + max(gradients, loss)
        return outputs + self.layer_inputs(length) * (mode == "recompute") + max(one_layer + gradients, loss)

    def layer_inputs(self, length: int) -> int:
        return self.layers * length * self.width * self.item

    def calibration(self, length: int, mode: str) -> int:
        return self._backward(length, mode, 2 * FLOAT * self.queries)

    def _adapted(self, targets: list[str] | None) -> list[Any]:
        """The outputs and inputs of each matrix with an adapter."""
        ends = tuple(f".{name}" for name in targets or self.lora_targets)
        return [shape for name, shape in self.matrices.items() if f".{name}".endswith(ends)]

    def adapter(self, rank: int, targets: list[str] | None) -> int:
        return FLOAT * rank * sum(map(sum, self._adapted(targets)))

    def training(self, length: int, mode: str, rank: int, targets: list[str] | None) -> int:
        """The adapter has a gradient, two moments and the optimizer's scratch copy, and takes its inputs as float32."""
        inputs = FLOAT * sum(width + rank for _, width in self._adapted(targets)) // len(self.attending)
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
        before, passing = (
            self._logits(length),
            self._pass(length, length, batch > 1 or any(x.window for x in self.attending)),
        )
        return batch * (before + max(self.cache(length) + max(passing, before), 2 * before))
