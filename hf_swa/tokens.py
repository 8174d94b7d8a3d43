"""A call's per-token arguments, checked, with the masks and positions brought to the host."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError, UnsupportedError
from .layout import Ledger, Span

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


@dataclass
class PromptPins:
    """The mask of a whole prompt, for every step of `generate`, which would neither slice nor extend a tensor."""

    mask: np.ndarray
    is_checked: bool = False

    def up_to(self, batch: int, end: int, has_drafts: bool) -> np.ndarray:
        rows, width = self.mask.shape
        if not self.is_checked and (end < width or (end > width and not has_drafts)):
            raise InputError(f"global_attention_mask covers {width} tokens, and the model's prompt has {end}")
        self.is_checked = True
        return np.pad(self.mask, ((0, 0), (0, end - width))).repeat(batch // rows, 0)


@dataclass
class Tokens:
    """Every array is [batch, columns]."""

    inputs: dict[str, Tensor]  # for the stock forward
    real: np.ndarray
    positions: np.ndarray
    pinned: np.ndarray | None = None
    ids: np.ndarray | None = None  # only where the cache must remember them

    def columns(self, start: int, stop: int | None = None) -> "Tokens":
        inputs = {name: value[:, start:stop] for name, value in self.inputs.items()}
        pinned, ids = (None if x is None else x[:, start:stop] for x in (self.pinned, self.ids))
        return Tokens(inputs, self.real[:, start:stop], self.positions[:, start:stop], pinned, ids)

    def enter(self, ledger: Ledger, sinks: int) -> tuple[list[Span], Ledger]:
        return ledger.advance(self.real, self.positions, sinks, self.pinned, self.ids)

    @property
    def device(self) -> torch.device:
        return next(iter(self.inputs.values())).device

    def at(self, positions: np.ndarray) -> "Tokens":
        inputs = self.inputs | {"position_ids": torch.from_numpy(positions).to(self.device)}
        return replace(self, inputs=inputs, positions=positions)


def take_inputs(kwargs: dict[str, Any]) -> dict[str, Tensor]:
    inputs = {name: value for name in PER_TOKEN if (value := kwargs.pop(name, None)) is not None}
    tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
    if tokens is None or tokens.ndim != (2 if "input_ids" in inputs else 3) or not tokens.numel():
        raise InputError("pass input_ids of shape [batch, tokens], or inputs_embeds, with at least one token")
    if (positions := inputs.get("position_ids")) is not None:
        if positions.shape not in (shape := tuple(tokens.shape[:2]), (1, shape[1]), shape[1:]):
            raise InputError(f"position_ids has shape {tuple(positions.shape)}; expected {shape}")
        inputs["position_ids"] = positions.expand(shape)
    return inputs


def read_mask(name: str, mask: Any, batch: int, seen: int, columns: int) -> np.ndarray:
    """It covers the new columns, and may cover the `seen` ones before them."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        advice = ", not a custom 4-D mask; to pack documents, restart position_ids at 0" * (name == "attention_mask")
        raise UnsupportedError(f"a patched model takes {name} as a tensor of shape [batch, tokens]{advice}")
    if mask.shape not in ((batch, seen + columns), (batch, columns)):
        raise InputError(f"{name} has shape {tuple(mask.shape)}; expected {(batch, seen + columns)}")
    return mask.bool().cpu().numpy()


def read_pins(mask: Any, ledger: Ledger, columns: int, sinks: int, has_drafts: bool) -> np.ndarray | None:
    """The new columns that are pinned, if any are."""
    batch, seen = len(ledger.rows), ledger.columns
    if mask is None or (isinstance(mask, PromptPins) and mask.is_checked and mask.mask.shape[1] <= seen):
        return None
    if isinstance(mask, PromptPins):
        pinned = mask.up_to(batch, seen + columns, has_drafts)
    else:
        is_choices = isinstance(mask, Tensor) and mask.ndim == 3  # whose head flattens only the other inputs
        pinned = read_mask("global_attention_mask", mask.flatten(0, 1) if is_choices else mask, batch, seen, columns)
    if pinned.shape[1] > columns:
        ledger.check_pins(pinned[:, :seen], sinks)
    return pinned[:, -columns:] if pinned[:, -columns:].any() else None
