"""What travels through the stock `forward` to each layer."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..kernels.spec import AttentionSpec
from .attachment import ModelAttention


class Plan(ABC):
    """It is a keyword argument, so threads and recomputed layers each see their own."""

    def __init__(self, model: ModelAttention) -> None:
        self.model, self.layers_run, self.is_traced = model, 0, torch.compiler.is_compiling()

    @abstractmethod
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, logits: Tensor | None
    ) -> Tensor:
        """From [batch, heads, tokens, width] to [batch, tokens, heads, width]. `logits` are learned sinks."""

    def finish(self, result: Tensor) -> None:  # noqa: B027
        """After the last layer."""


def check_heads(spec: AttentionSpec, k: Tensor) -> None:
    if len(spec.groups) > 1 and sum(len(group.heads) for group in spec.groups) != k.shape[1]:
        raise UnsupportedError("hf_swa cannot mix full and windowed heads in a layer under tensor parallelism")
