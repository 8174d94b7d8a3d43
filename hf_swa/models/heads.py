"""What surrounds attention: the projections that LoRA adapts, and the way from hidden states to logits."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .probe import UNMASKED, Seen, Unsupported, same
from .spec import Head


def lora_targets(twin: Any, calls: list[Seen], decoder: Any) -> tuple[tuple[str, ...], bool]:
    """The shortest endings of names that pick out attention's projections, and whether those are transposed."""
    own = {module for call in calls for module in call.module.modules() if isinstance(module, nn.Linear | Conv1D)}
    names = {module: f".{name}" for name, module in twin.base_model.named_modules()}
    others = "".join(f".{name}\n" for name, module in twin.named_modules() if module not in own)

    def shortest(name: str) -> str:
        words = name.split(".")[1:]
        endings = (".".join(words[-count:]) for count in range(1, len(words) + 1))
        is_alone = decoder is twin.base_model
        return next((ending for ending in endings if is_alone and f".{ending}\n" not in others), name[1:])

    targets = dict.fromkeys(shortest(name) for module, name in names.items() if module in own)
    return tuple(targets), any(isinstance(module, Conv1D) for module in own)


def head_of(twin: Any, ids: Tensor) -> Head | None:
    """The base model's output is replaced by nothing, and the output layer's by a ramp of known values."""
    linear, base, seen = twin.get_output_embeddings(), twin.base_model, {}
    if base is twin and twin.can_generate():
        raise Unsupported("a head that does not call its base model")
    if linear is None or base is twin:
        return None
    ramp = torch.tensor([2.0**-14, 1, -3, 10, 30, 2.0**40])

    def replace(_module: Any, arguments: Any, output: Tensor) -> Tensor:
        seen["input"], output[..., : len(ramp)] = arguments[0], ramp
        return output

    hooks = (
        base.register_forward_hook(lambda _, __, output: seen.update(hidden=output[0])),
        base.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"swa_plan": []}), with_kwargs=True),
        linear.register_forward_hook(replace),
    )
    base.config.get_text_config()._attn_implementation = UNMASKED
    logits = twin(input_ids=ids, use_cache=False, return_dict=True, swa_plan=[]).logits
    for hook in hooks:
        hook.remove()
    if "hidden" not in seen:
        raise Unsupported("a head that does not call its base model")
    if "input" not in seen or logits.shape[-1] != linear.weight.shape[0]:
        return None
    scores, before = logits[0, 0, : len(ramp)], _rounded(seen["input"].norm() / seen["hidden"].norm())
    after, cap = _rounded(scores[0] / ramp[0]), _rounded(scores[-1]) if scores[-1] < 2**20 else None
    expected = (ramp * after / cap).tanh() * cap if cap else ramp * after
    fits = same(scores[:-1], expected[:-1]) and same(seen["input"], seen["hidden"] * before)
    return Head(before, after, cap) if fits else None


def _rounded(value: Tensor) -> float:
    return float(f"{float(value):.6g}")
