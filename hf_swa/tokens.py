"""A call's per-token arguments, checked, with the masks and positions brought to the host."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError, UnsupportedError
from .layout import Ledger, Span

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
# `generate` neither slices nor extends a mask that it does not know, so this holds (base model, mask) while it runs.
prompt_pins: ContextVar[tuple[Any, np.ndarray] | None] = ContextVar("prompt_pins", default=None)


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
        raise UnsupportedError(
            f"a patched model takes a 2-D tensor, not a custom 4-D {name}; to pack documents, restart position_ids at 0"
        )
    if mask.shape not in ((batch, seen + columns), (batch, columns)):
        raise InputError(f"{name} has shape {tuple(mask.shape)}; expected {(batch, seen + columns)}")
    return mask.bool().cpu().numpy()


def read_pins(base: Any, mask: Any, ledger: Ledger, columns: int, sinks: int) -> np.ndarray | None:
    """The new columns that are pinned, if any are."""
    batch, seen = len(ledger.rows), ledger.columns
    if mask is not None:
        if isinstance(mask, Tensor) and mask.ndim == 3:  # multiple choice, whose head flattens the other inputs
            mask = mask.flatten(0, 1)
        pinned = read_mask("global_attention_mask", mask, batch, seen, columns)
    elif (given := prompt_pins.get()) and given[0] is base and given[1].shape[1] > seen:
        pinned = np.zeros((batch, seen + columns), dtype=bool)
        pinned[:, : given[1].shape[1]] = given[1][:, : seen + columns].repeat(batch // len(given[1]), 0)
    else:
        return None
    if pinned.shape[1] > columns:
        ledger.check_pins(pinned[:, :seen], sinks)
    return pinned[:, -columns:] if pinned[:, -columns:].any() else None
