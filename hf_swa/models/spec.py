"""All that hf_swa knows of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import UnsupportedError
from ..spec.layers import LayerSpec, RotarySpec, resolve
from ..spec.pattern import Layers, Pattern
from .parts import transformers_models

__all__ = ["Head", "LayerSpec", "ModelSpec", "RotarySpec"]


class Head(NamedTuple):
    """The logits are `cap * tanh(after * lm_head(before * hidden) / cap)`."""

    before: float = 1.0
    after: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]  # by their `layer_idx`
    context: int  # the most tokens that it takes
    lora_targets: tuple[str, ...] = ()
    transposed_weights: bool = False  # its projections are Conv1D, not Linear
    head: Head | None = None  # None without a language model's head, or with one of another form
    is_encoder: bool = False
    is_recurrent: bool = False  # it carries a state beside attention: linear attention, Mamba, a convolution
    has_position_table: bool = False
    first_position: int = 0
    rope_switch: int | None = None  # the length past which longrope takes its other frequencies
    decoder: str = ""  # the path of the text model in the base model
    media_inputs: tuple[str, ...] = ()  # the base model's arguments for images and sound
    attention_code: frozenset[str] = frozenset()  # the names of the `forward` functions that attend

    @property
    def native_windows(self) -> list[int | None]:
        return [layer.window for layer in self.layers]

    @property
    def kv_heads(self) -> list[int]:
        return [layer.kv_heads for layer in self.layers]

    @property
    def sources(self) -> list[int | None]:
        return [layer.source for layer in self.layers]

    @property
    def softmax_layers(self) -> int:
        return sum(layer.attends for layer in self.layers)

    @property
    def rotaries(self) -> tuple[RotarySpec, ...]:
        return tuple(dict.fromkeys(layer.rotary for layer in self.layers if layer.rotary))

    @property
    def has_rotary(self) -> bool:
        return bool(self.rotaries)

    @property
    def has_softcap(self) -> bool:
        return any(layer.softcap for layer in self.layers)

    def resolve(self, pattern: Pattern) -> Layers:
        if self.is_encoder and pattern.kv_dtype:
            raise UnsupportedError("an encoder has no cache, so it takes no kv_dtype")
        return resolve(pattern, self.layers)

    def is_endless(self, pattern: Pattern) -> bool:
        """Whether a text may run on without end: no head sees all of it, and positions do not run out."""
        has_room = pattern.window + pattern.sinks < self.context and pattern.sinks < self.context // 2
        is_windowed = all(rule.window for groups in self.resolve(pattern) for rule, _ in groups)
        return is_windowed and not self.is_encoder and (has_room or not self.has_position_table)

    def decoder_of(self, model: Any) -> Any:
        return transformers_models(model)[-1].get_submodule(self.decoder)

    def logits_of(self, model: Any) -> Callable[[Tensor], Tensor]:
        """From the last hidden states to the logits."""
        if self.head is None:
            raise UnsupportedError("hf_swa cannot compute this model's logits in pieces, as its head has another form")
        linear, (before, after, cap) = model.get_output_embeddings(), self.head

        def logits(hidden: Tensor) -> Tensor:
            scores = linear(hidden if before == 1 else hidden * before)
            scores = scores if after == 1 else scores * after
            return (scores / cap).tanh() * cap if cap else scores

        return logits
