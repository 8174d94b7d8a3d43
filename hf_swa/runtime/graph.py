"""Replaying decode steps as a CUDA graph. A ring has a fixed shape, and full heads' storage grows in steps."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..attention.step import StepPlan
from ..cache import Store
from ..pattern import Rule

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


def capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`step` runs more than once, which is safe: it writes the same token to the same slot."""
    with torch.cuda.device(device):
        stream, graph = _side_stream(device, threading.get_ident()), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles the kernels and fills the plan's memo, neither of which a capture allows
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Replayer:
    """Lives for one `generate` call, so the model cannot change under its graph."""

    def __init__(self) -> None:
        self.storage: list[Any] = []
        self.steps = self.steps_in_place = 0
        self.replay: Callable[[], Tensor] | None = None

    def step(self, plan: StepPlan, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """The output of `forward(**arguments)`, from a graph once the cache has stayed where it is."""
        self.steps += 1
        if self.steps <= EAGER_STEPS:
            return forward(**arguments)
        smallest = self._reserve(plan)
        if self.steps_in_place < 2:  # beam search, for one, moves the cache at every step
            return forward(**arguments)
        layers = zip(plan.setting.layers, plan.setting.rotaries, strict=True)
        keys = dict.fromkeys((rule, rotary) for groups, rotary in layers for rule, _ in groups)
        plan.views = {key: plan.view(*key, smallest[key[0]].keys, smallest[key[0]].capacity) for key in keys}
        tensors = [leaf for leaf in tree_leaves((arguments, plan.views)) if isinstance(leaf, Tensor)]
        if self.replay is None:
            self._capture(plan, forward, arguments)
        else:
            for fixed, new in zip(self.inputs, tensors, strict=True):
                fixed.copy_(new)
        assert self.replay is not None
        hidden = self.replay().clone()
        plan.layers_run = len(plan.setting.layers)
        return dataclasses.replace(self.output, last_hidden_state=hidden)

    def _reserve(self, plan: StepPlan) -> dict[Rule, Store]:
        """Grow the stores if need be, and drop the graph if any has moved. Returns each rule's smallest store."""
        assert plan.cache is not None
        stores = plan.cache.each_store()
        for store in stores:
            limit = plan.cache.ring(store.rule).limit
            store.reserve(plan.batch, min(plan.longest + -plan.longest % GROWTH, limit), limit, store.keys)
        storage = [(store.keys.data_ptr(), store.values.data_ptr(), store.keys.shape) for store in stores]
        if storage != self.storage:
            self.storage, self.steps_in_place, self.replay = storage, 0, None
        self.steps_in_place += 1
        return {store.rule: store for store in sorted(stores, key=lambda store: -store.capacity)}

    def _capture(self, plan: StepPlan, forward: Callable[..., Any], arguments: dict[str, Any]) -> None:
        arguments = {name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()}
        self.inputs = [leaf for leaf in tree_leaves((arguments, plan.views)) if isinstance(leaf, Tensor)]
        self.plan = plan  # the graph reads tensors that only the plan holds

        def step() -> Tensor:
            self.output = forward(**arguments)
            return self.output.last_hidden_state

        self.replay = capture(step, arguments["position_ids"].device)
