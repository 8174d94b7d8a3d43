"""The Triton back end for CUDA, whose kernels take the sinks along with the band. Importing it needs Triton."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from ..base import Backend, Gradients, Softmax, rotated
from ..parts import Mask, Part
from . import decode, span

INTERPRETED = triton.knobs.runtime.interpret
MAX_SINKS, MAX_WIDTH, MAX_PARTS = 64, 256, 64
PROGRAMS = 512  # decode splits the keys until there are about this many programs


def applies(device: torch.device, dtype: torch.dtype, width: int, dropout: float) -> bool:
    if dropout or width > MAX_WIDTH:
        return False
    if INTERPRETED:
        return dtype in (torch.float32, torch.float16)
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and dtype.itemsize == 2


def _tile(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@functools.cache
def _has_large_shared_memory(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))


def _tiles(q: Tensor, kernel: str) -> dict[str, int]:
    """(queries, keys, warps, stages) that fit the card's shared memory. Fixed, as tuning would compile many times."""
    width = _tile(q.shape[-1])
    if INTERPRETED:
        choice = (32, 16, 4, 1)
    elif width > 128:
        choice = (32, 32, 4, 1)
    elif _has_large_shared_memory(q.device):
        choice = {"forward": (128, 64, 8, 3), "queries": (128, 32, 8, 3), "keys": (64, 128, 8, 2)}[kernel]
    else:
        choice = {"forward": (64, 64, 4, 2), "queries": (64, 32, 4, 2), "keys": (32, 64, 4, 2)}[kernel]
    return dict(zip(("BM", "BN", "num_warps", "num_stages"), choice, strict=True), D=q.shape[-1], BD=width)


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _has_kernel(part: Part, q: Tensor, k: Tensor) -> bool:
    """Plain causal attention has a fused kernel already, so a short prompt never waits for the compiler."""
    if part.mask.packing or part.mask.right != 0 or (part.mask.left is None and k[part.keys].shape[1] == q.shape[1]):
        return False
    return all(
        mask.bias is None
        and k[keys].shape[1] <= MAX_SINKS
        and (not turn or (turn.cos.shape[-1] == q.shape[-1] and not turn.interleaved))
        for _, keys, mask, turn, _ in part.anchors
    )


def _launch(part: Part, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[list[Any], dict[str, Any], Any]:
    """The kernels' tensors, [rows, KV heads, (query heads of each,) tokens, width], sizes, and sinks' sizes."""
    extras: list[Any] = [None] * 4
    for _, keys, _, query_rotation, key_rotation in part.anchors:
        sinks = rotated(k[keys], key_rotation).transpose(1, 2), v[keys].transpose(1, 2), *(query_rotation or ())[:2]
        extras[: len(sinks)] = [x.contiguous() for x in sinks]
    k, v = (_dense(x[part.keys]).transpose(1, 2) for x in (k, v))
    q, (_, length, heads, width) = _dense(q).unflatten(2, (k.shape[1], -1)).permute(0, 2, 3, 1, 4), q.shape
    sizes = {name: x.stride()[:-1] for name, x in zip(("sq", "sk", "sv"), (q, k, v), strict=True)} | {
        "so": (length * heads * width, q.shape[2] * width, width, heads * width),
        "length": length,
        "past": k.shape[2] - length,
        "groups": q.shape[1],
        "repeats": q.shape[2],
        "window": k.shape[2] if part.mask.left is None else part.mask.left + 1,
        "scale": scale,
    }
    count, cos = 0 if extras[0] is None else extras[0].shape[2], extras[2]
    stride = 0 if cos is None or len(cos) == 1 else cos[0].numel()
    return [q, k, v, *extras], sizes, {"sinks": count, "BS": _tile(count), "turn_stride": stride}


class Triton(Backend):
    """Whatever it has no kernel for goes to `stock`."""

    def __init__(self, stock: Backend) -> None:
        self.stock, self.packs = stock, stock.packs

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, softmax: Softmax) -> tuple[Tensor, Tensor]:
        return self.stock.forward(q, k, v, mask, softmax)

    def backward(self, *arguments: Any) -> Gradients:
        return self.stock.backward(*arguments)

    def part(self, part: Part, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
        if not _has_kernel(part, q, k):
            return super().part(part, q, k, v, softmax)
        (rows, length, heads, _), tiles = q.shape, _tiles(q, "forward")
        inputs, sizes, sinks = _launch(part, q, k, v, softmax.scale)
        out, lse = q.new_empty(q.shape), q.new_empty(rows, heads, length, dtype=torch.float32)
        with torch.cuda.device_of(q):
            grid = (rows * heads * triton.cdiv(length, tiles["BM"]),)
            span.forward[grid](*inputs, out, lse, **sizes, **sinks, **tiles)
        return out, lse.mul_(math.log(2)).transpose(1, 2)

    def part_backward(self, part: Part, saved: tuple[Tensor, ...], dk: Tensor, dv: Tensor, softmax: Softmax) -> Tensor:
        grad, q, k, v, out, lse = saved
        if not _has_kernel(part, q, k):
            return super().part_backward(part, saved, dk, dv, softmax)
        inputs, sizes, sinks = _launch(part, q, k, v, softmax.scale)
        grad, out, lse = grad.contiguous(), out.contiguous(), lse.transpose(1, 2).contiguous() / math.log(2)
        dq, delta, (q, k, v, sink_keys, *_) = q.new_empty(q.shape), torch.empty_like(lse), inputs
        dkeys, dvalues, tiles = k.new_empty(k.shape), v.new_empty(v.shape), _tiles(q, "queries")
        programs = (triton.cdiv(q.shape[3], tiles["BM"]), *q.shape[:3])
        shares: Any = [None if sink_keys is None else lse.new_empty(*programs, *sink_keys.shape[2:]) for _ in range(2)]
        with torch.cuda.device_of(q):
            grid = (math.prod(programs),)
            span.backward_queries[grid](*inputs, out, lse, grad, delta, dq, *shares, **sizes, **sinks, **tiles)
            tiles = _tiles(q, "keys")
            grid = (k.shape[:2].numel() * triton.cdiv(k.shape[2], tiles["BN"]),)
            span.backward_keys[grid](q, k, v, lse, grad, delta, dkeys, dvalues, **sizes, **tiles)
        dk[part.keys] += dkeys.transpose(1, 2)
        dv[part.keys] += dvalues.transpose(1, 2)
        for _, keys, _, _, rotation in part.anchors:
            dk[keys] += rotated(shares[0].sum((0, 3)).transpose(1, 2), rotation and rotation.inverse())
            dv[keys] += shares[1].sum((0, 3)).transpose(1, 2)
        return dq

    def decode(
        self, q: Tensor, entries: Tensor, where: list[Tensor], sizes: list[int], scale: float, *unused: Any
    ) -> Tensor:
        (starts, lengths, _), (batch, heads), width = where, q.shape[:2], q.shape[3]
        block = 16 if INTERPRETED else 64 if width <= 128 else 32
        parts = min(triton.cdiv(PROGRAMS, len(lengths)), triton.cdiv(sizes[0], block), MAX_PARTS)
        q, out, repeats = q.contiguous(), q.new_empty(batch, 1, heads, width), batch * heads // len(lengths)
        partial = q.new_empty(batch * heads, parts, width, dtype=torch.float32)
        lse, widths = partial.new_empty(partial.shape[:-1]), {"D": width, "BD": _tile(width)}
        with torch.cuda.device_of(q):
            decode.split[len(lengths), parts](
                q, entries, starts, lengths, partial, lse, scale, repeats,
                **widths, BR=_tile(repeats), BN=block, num_stages=2,
            )  # fmt: skip
            decode.join[(batch * heads,)](partial, lse, out, parts, **widths, BP=MAX_PARTS)
        return out
