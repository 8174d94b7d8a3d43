"""What the kernels for windowed heads have in common."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import PIN_MEMORY

from ..models.rotary import Rotary, Rotation
from ..spec.layers import RotarySpec
from ..spec.pattern import Rule

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class WindowKernel(ABC):
    """Serves the slots of one group, which share a block table and so a plan for each step."""

    def __init__(self, rule: Rule, block: int, vllm_config: Any) -> None:
        assert rule.window
        self.rule, self.window, self.sinks, self.block = rule, rule.window, rule.sinks, block
        self.config, self.dtype, self.sink_blocks = vllm_config, vllm_config.model_config.dtype, -(-rule.sinks // block)
        self._planned: tuple[Any, Any] = None, None

    @cached_property
    def rotaries(self) -> dict[RotarySpec, Rotary]:
        """Made at the first step. What is made with the weights is lost when vLLM sleeps."""
        frequencies, device = self.config.model_config.hf_swa.frequencies, self.config.device_config.device
        return {
            spec: Rotary(torch.tensor(values, dtype=torch.float32, device=device), 2**62, spec.start, spec.interleaved)
            for spec, values in frequencies.items()
            if self.sinks
        }

    @classmethod
    @abstractmethod
    def takes(cls, cache_dtype: str, model_config: Any) -> bool:
        """Whether it reads a cache in this quantized format."""

    @abstractmethod
    def plan(self, batch: Any, starts: np.ndarray, lengths: np.ndarray) -> Any:
        """`starts` has the requests' edges among the step's tokens, and `lengths` counts their earlier ones too."""

    @abstractmethod
    def attend(self, plan: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, out: Tensor) -> None:
        """Stores `k` and `v` in `cache`, [blocks, heads, tokens, 2 x width], and fills `out`, shaped as `q` is."""

    def plan_once(self, batch: Any) -> Any:
        """vLLM asks once for each number of heads. Without speculation, the host's bounds are the true lengths."""
        if self._planned[0] is not batch:
            starts, lengths = batch.query_start_loc_cpu.numpy(), batch.seq_lens_cpu_upper_bound.numpy()
            self._planned = batch, self.plan(batch, starts[: batch.num_reqs + 1], lengths[: batch.num_reqs])
        return self._planned[1]

    def turns(self, positions: Tensor) -> dict[RotarySpec | None, Rotation]:
        """For queries at these positions, to where they see the sinks from."""
        both = torch.stack([positions, positions.clamp(max=self.window + self.sinks - 1)])
        return {name: each.rotation(each.angles(both).diff(dim=0)[0]) for name, each in self.rotaries.items()}


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the step before."""
    host = torch.from_numpy(np.ascontiguousarray(values))
    return (host.pin_memory() if PIN_MEMORY and device.type != "cpu" else host).to(device, non_blocking=True)


def to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """At a scale of one, as vLLM has it for a checkpoint without scales."""
    highest = torch.finfo(dtype).max
    return x.clamp(-highest, highest).to(dtype)
