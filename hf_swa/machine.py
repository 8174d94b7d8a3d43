"""Fitting the defaults to the machine: its device, a dtype that is fast on it, and how much work takes how long."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch

from .errors import InputError
from .families import context_of


class Processes:
    """This process and its device: alone, or among those that `accelerate launch` or `torchrun` started."""

    def __init__(self, device: str | None) -> None:
        try:
            self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            self.state = None
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                from accelerate import PartialState

                # The others wait while the main process calibrates.
                self.state = PartialState(cpu=self.device.type == "cpu", timeout=timedelta(hours=24))
                self.device = self.device if self.device.type == "cpu" else self.state.device
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"cannot use the device {device!r}: {error}") from error
        self.count: int = self.state.num_processes if self.state else 1
        self.is_main: bool = self.state.is_main_process if self.state else True

    def wait(self) -> None:
        if self.count > 1:
            torch.distributed.barrier()

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.wait()
        yield
        if self.is_main:
            self.wait()


def choose_dtype(stored: torch.dtype | None, device: torch.device) -> str:
    """bfloat16 for half-precision weights on hardware that has it. float16 would need loss scaling to train."""
    if stored not in (torch.bfloat16, torch.float16):
        return "float32"
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    half, full = (torch.ones(384, 384, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    return "bfloat16" if best_seconds(lambda: half @ half, 5) < best_seconds(lambda: full @ full, 5) else "float32"


def seconds_per_token(model: Any) -> float:
    """Of a forward pass."""
    length = min(512 if model.device.type == "cpu" else 4096, context_of(model.config))
    ids = torch.arange(length, device=model.device)[None] % model.config.get_text_config().vocab_size
    with torch.no_grad():
        return best_seconds(lambda: model.base_model(ids, use_cache=False)[0].sum().item(), 3) / length


def affordable(seconds: float, each: float, least: int, most: int) -> int:
    """How many times work that takes `each` fits into `seconds`, in multiples of `least` so that noise seldom shows."""
    return min(max(int(seconds / each) // least, 1) * least, most)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def best_seconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
