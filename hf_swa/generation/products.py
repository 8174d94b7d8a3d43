"""Faster float32 linear layers for inference on CPUs where PyTorch's default BLAS is slow, as MKL is on AMD.

Once attention is windowed, those layers are nearly all of a step. PyTorch also ships oneDNN, which computes the same
float32 products; it is used only where it measures clearly faster.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..machine import best_seconds

MIN_WIDTH = 256  # narrower layers are bound by Python
MIN_ROWS = 8


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def onednn_is_faster() -> bool:
    x, weight = (torch.ones(rows, 768, dtype=torch.float32, device="cpu") for rows in (64, 768))
    return 1.3 * best_seconds(lambda: _onednn(x, weight), 8) < best_seconds(lambda: F.linear(x, weight), 8)


class _OneDnnLinear(TorchFunctionMode):
    """Holds for one thread and one call, and changes no module."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and not types and args[0].numel() and all(map(_is_plain, args)):
            return _onednn(*args)
        # GPT-2's layers keep their weights transposed, which pays only from a few rows on.
        is_layer = func is torch.addmm and not kwargs and not types and args[0].ndim == 1
        if is_layer and len(args[1]) >= MIN_ROWS and all(map(_is_plain, args)):
            return _onednn(args[1], args[2].T, args[0])
        return func(*args, **kwargs) if kwargs else func(*args)


def _is_plain(x: Tensor | None) -> bool:
    return x is None or (
        type(x) in (Tensor, nn.Parameter) and x.dtype == torch.float32 and x.is_cpu and x.is_contiguous()
    )


def fast_products(model: Any) -> contextlib.AbstractContextManager[Any]:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return contextlib.nullcontext()
    weight = next(model.parameters())  # the embeddings
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.shape[-1] >= MIN_WIDTH
    if suits and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and onednn_is_faster():
        return _OneDnnLinear()
    return contextlib.nullcontext()
