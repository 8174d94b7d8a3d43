"""The inputs of a patched base model. Text goes on to the patch, and images and sound are refused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..runtime.attachment import attachment_of
from .forward import base_forward


def text_forward(
    base: Any, forward: Callable[..., Any], /, *, global_attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    if attachment := attachment_of(base):
        kwargs.pop("logits_to_keep", None)  # with it, some models give their last layers fewer queries than keys
        for name in attachment.spec.media_inputs:
            if name not in ("labels", "logits_to_keep") and _holds_media(name, kwargs.get(name)):
                raise UnsupportedError(
                    f"a patched model reads text alone, and takes no images, video or sound ({name}); "
                    "hf_swa.unpatch(model) brings those back"
                )
            kwargs.pop(name, None)
        if (positions := kwargs.get("position_ids")) is not None and positions.ndim == 3:
            if _may_read(positions) and (positions[-3:] != positions[-1]).any():
                raise UnsupportedError("a patched model reads text alone, and takes no position_ids of images or video")
            kwargs["position_ids"] = positions[-1]
    return base_forward(base, forward, global_attention_mask=global_attention_mask, **kwargs)


def _may_read(values: Tensor) -> bool:
    """A decode step must not wait for the device."""
    return values.shape[-1] > 1 and not torch.compiler.is_compiling()


def _holds_media(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(each is not None for each in value.values())
    if value is not None and name.endswith("token_type_ids"):  # which a processor gives to plain text too
        return _may_read(value) and bool(value.any())
    is_setting = all(isinstance(each, int | str) for each in (value if isinstance(value, list | tuple) else [value]))
    return value is not None and not is_setting
