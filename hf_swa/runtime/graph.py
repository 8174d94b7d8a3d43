"""Replaying decode steps as a CUDA graph. A ring has a fixed shape, and full heads' storage grows in steps."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cache.slots import Slots
from ..cache.state import BatchState
from .call import Call
from .tokens import Tokens

EAGER_STEPS = 16  # a short answer is over before a capture would pay
GROWTH = 512  # slots; each growth needs a new capture


def can_capture(base: Any) -> bool:
    """Not if a step waits on the host: mixtures of experts route there, and accelerate's hooks move data."""
    in_one_place = not any("_hf_hook" in vars(module) for module in base.modules())
    return base.device.type == "cuda" and in_one_place and not getattr(base.config, "num_experts_per_tok", None)


@functools.lru_cache(32)
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """Reused, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def capture(step: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], Tensor]]:
    """Take one step, which also compiles its kernels. Returns its result, and a call that takes the next."""
    with torch.cuda.device(device):
        stream, graph = _side_stream(device, threading.get_ident()), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return first, replay


class Replayer:
    """Lives for one `generate` call, so the model cannot change under its graph. The graph counts the tokens too."""

    def __init__(self) -> None:
        self.steps = 0
        self.state: BatchState | None = None  # the graph's own, which it changes in place
        self.slots: list[Slots] = []

    def step(self, call: Call) -> Any:
        """`call.read` of a regular step."""
        self.steps += 1
        cache, tokens, extent = call.cache, call.request.tokens, call.extent
        if self.steps <= EAGER_STEPS or cache is None or call.request.may_read or tokens.positions is not None:
            return call.read(tokens)
        cache.reserve(extent.tokens + 1)
        if call.state is not self.state or cache.stores.slots() != self.slots:  # the storage has moved
            cache.reserve(extent.tokens + GROWTH)
            self.slots = cache.stores.slots()
            hidden = self._capture(call, tokens)
        else:
            for name, fixed in self.inputs.items():
                fixed.copy_(tokens.inputs[name])
            hidden = self.replay()
        assert self.state is not None
        call.state, call.extent = self.state, type(extent)(*(value + 1 for value in extent))
        return dataclasses.replace(self.output, last_hidden_state=hidden.clone())

    def _capture(self, call: Call, tokens: Tokens) -> Tensor:
        assert call.cache is not None
        self.inputs, longest = {name: x.clone() for name, x in tokens.inputs.items()}, call.cache.capacity.tokens
        self.state, extent = BatchState(*(x.clone() for x in call.state)), call.extent
        state = self.state

        def step() -> Tensor:
            call.state, call.extent = state, extent
            self.output = call.read(Tokens(self.inputs), longest)
            state.overwrite(call.state)
            return self.output.last_hidden_state

        hidden, self.replay = capture(step, state.counts.device)
        return hidden
