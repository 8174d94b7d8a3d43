"""What a backward pass finds of the forward pass. Each mode gives the same gradients, in less memory than the last.

- "keep": everything.
- "recompute": each layer's input.
- "offload": each layer's input, in the host's memory; and the MLP is recomputed a piece at a time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..planning.pieces import MLP_TOKENS


@contextlib.contextmanager
def activations(model: nn.Module, mode: str) -> Iterator[None]:
    """Transformers' own checkpointing works only in training mode, which would switch dropout on in calibration."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with contextlib.ExitStack() as stack:
        for layer in layers if mode != "keep" else ():
            stack.enter_context(_wrapped(layer, _offloaded if mode == "offload" else _recomputed))
            if mode == "offload" and hasattr(layer, "mlp"):
                stack.enter_context(_wrapped(layer.mlp, _in_pieces))
        yield


@contextlib.contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).pop("forward", None)  # accelerate's device hook, if there is one
    vars(module)["forward"] = functools.partial(wrapper, own or module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _offloaded(forward: Callable[..., Any], /, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=hidden.is_cuda):
        return _recomputed(forward, hidden, *args, **kwargs)


def _in_pieces(forward: Callable[..., Any], /, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:  # which may have to be cut too
        return forward(hidden, *args, **kwargs)
    pieces = [_recomputed(forward, piece.contiguous()) for piece in hidden.split(MLP_TOKENS, -2)]
    if isinstance(pieces[0], Tensor):
        return torch.cat(pieces, -2)
    return torch.cat([piece[0] for piece in pieces], -2), *pieces[0][1:]  # a router's scores, which no loss here uses
