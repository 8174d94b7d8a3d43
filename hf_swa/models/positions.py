"""How queries and keys change with the position, found from one token at many positions."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from ..spec.layers import RotarySpec
from .probe import Seen, Unsupported, same


class RotaryFinder:
    """Made before the run, in which each row is one token and the first rows are the same token at `positions`."""

    def __init__(self, base: Any, positions: Tensor) -> None:
        self.positions = positions
        self.outputs: dict[str, list[Any]] = {}
        self.modules = {path: module for path, module in base.named_modules() if _frequencies(module)}
        self.found: list[RotarySpec] = []
        for path, module in self.modules.items():
            outputs = self.outputs.setdefault(path, [])
            module.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.append(output))

    def of(self, call: Seen) -> RotarySpec | None:
        q, k = (x[: len(self.positions), :, 0] for x in (call.q, call.k))
        q = q / q.norm(dim=-1, keepdim=True)  # a scale that grows with the position leaves the distances as they are
        x = torch.cat([q, k / k.norm(dim=-1, keepdim=True)[:1]], 1)
        if same(x, x[:1].expand_as(x)):
            return None
        for rotary in itertools.chain(tuple(self.found), self._candidates(x.shape[-1])):
            if rotary.start + rotary.width <= x.shape[-1] and same(x, self._turned(x[:1], rotary)):
                self.found += [rotary] * (rotary not in self.found)
                return rotary
        raise Unsupported("positions that are neither learned nor a plain rotation of queries and keys")

    def _angles(self, path: str, buffer: str) -> Tensor:
        return self.positions[:, None, None] * getattr(self.modules[path], buffer).float()

    def _candidates(self, head: int) -> Any:
        for path, module in self.modules.items():
            for buffer in _frequencies(module):
                width = 2 * len(getattr(module, buffer))
                if width <= head and (table := self._table(path, buffer)):
                    for start, interleaved in itertools.product((0, head - width), (False, True)):
                        yield RotarySpec(path, buffer, start, width, interleaved, table)

    def _table(self, path: str, buffer: str) -> Any:
        angles = self._angles(path, buffer)
        forms = {"halves": angles.repeat(1, 1, 2), "pairs": angles.repeat_interleave(2, -1), "once": angles}
        for output in self.outputs[path]:
            is_complex = isinstance(output, Tensor) and output.is_complex()
            if is_complex or isinstance(output, tuple) and len(output) == 2:
                turns = (output if is_complex else torch.complex(*output))[: len(angles)]
                for name, form in forms.items():
                    if same(turns / turns.abs(), torch.polar(torch.ones_like(form), form)):
                        return "complex" if is_complex else name
        return None

    def _turned(self, x: Tensor, rotary: RotarySpec) -> Tensor:
        angles = self._angles(rotary.module, rotary.buffer)
        channels = torch.arange(rotary.start, rotary.start + rotary.width)
        first, second = channels.view(-1, 2).T if rotary.interleaved else channels.view(2, -1)
        pairs = torch.complex(x[..., first], x[..., second]) * torch.polar(torch.ones_like(angles), angles)
        turned = x.repeat(len(angles), 1, 1)
        turned[..., first], turned[..., second] = pairs.real, pairs.imag
        return turned


def _frequencies(module: Any) -> list[str]:
    """Of a module that takes positions: one set, or one for each kind of layer."""
    names = [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False) if "inv_freq" in name]
    arguments: Any = inspect.signature(module.forward).parameters if names else ()
    if "position_ids" not in arguments:
        return []
    if "inv_freq" in names:
        return ["inv_freq"]
    return [name for name in names if "layer_type" in arguments and not name.endswith("original_inv_freq")]
