"""A call's per-token arguments, checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, UnsupportedError

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


@dataclass
class PromptPins:
    """The mask of a whole prompt, for every call of `generate`, which would neither slice nor extend a tensor."""

    mask: Tensor
    is_checked: bool = False

    def up_to(self, batch: int, end: int, has_drafts: bool) -> Tensor:
        rows, width = self.mask.shape
        if not self.is_checked and (end < width or (end > width and not has_drafts)):
            raise InputError(f"global_attention_mask covers {width} tokens, and the model's prompt has {end}")
        self.is_checked = True
        return F.pad(self.mask, (0, end - width)).repeat_interleave(batch // rows, 0)


class Tokens(NamedTuple):
    """Each tensor is [batch, columns, ...]. None means all real, counted by the cache, and none pinned."""

    inputs: dict[str, Tensor]  # for the stock forward
    real: Tensor | None = None
    positions: Tensor | None = None
    pinned: Tensor | None = None

    @property
    def first(self) -> Tensor:
        return self.inputs["input_ids" if "input_ids" in self.inputs else "inputs_embeds"]

    @property
    def ids(self) -> Tensor | None:
        """If they are all that it would take to read the tokens again."""
        return None if "token_type_ids" in self.inputs else self.inputs.get("input_ids")

    def columns(self, start: int, stop: int | None = None) -> "Tokens":
        inputs = {name: value[:, start:stop] for name, value in self.inputs.items()}
        return Tokens(inputs, *(None if x is None else x[:, start:stop] for x in self[1:]))


def take_tokens(kwargs: dict[str, Any]) -> Tokens:
    inputs = {name: value for name in PER_TOKEN if (value := kwargs.pop(name, None)) is not None}
    tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
    if tokens is None or tokens.ndim != (2 if "input_ids" in inputs else 3) or not tokens.numel():
        raise InputError("pass input_ids of shape [batch, tokens], or inputs_embeds, with at least one token")
    if (positions := inputs.get("position_ids")) is not None:
        batch, columns = tokens.shape[:2]
        if (
            positions.ndim not in (1, 2)
            or positions.shape[-1] != columns
            or positions.numel() not in (columns, batch * columns)
        ):
            raise InputError(f"position_ids has shape {tuple(positions.shape)}; expected {(batch, columns)}")
        positions = inputs["position_ids"] = positions.to(tokens.device, torch.int64).expand(batch, columns)
    return Tokens(inputs, positions=positions)


def read_mask(name: str, mask: Any, batch: int, seen: int | None, columns: int) -> Tensor:
    """It covers the new columns, and may cover the `seen` ones before them, if the host knows their number."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        advice = ", not a custom 4-D mask; to pack documents, restart position_ids at 0" * (name == "attention_mask")
        raise UnsupportedError(f"a patched model takes {name} as a tensor of shape [batch, tokens]{advice}")
    whole = max(mask.shape[1], columns) if seen is None else seen + columns
    if mask.shape[0] != batch or (mask.shape[1] != whole and mask.shape[1] != columns):
        raise InputError(f"{name} has shape {tuple(mask.shape)}; expected {(batch, whole)}")
    return mask.bool()
