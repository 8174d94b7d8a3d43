"""The machine: its device, the dtype that suits it, its free memory and its speed."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from ..errors import InputError

HOST = torch.device("cpu")
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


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
            (probe := torch.zeros(1, device=self.device)).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"cannot use the device {device!r}: {error}") from error
        self.device = probe.device  # with its index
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


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Kernels, random states and libraries that name no device use the current one."""
    return torch.accelerator.device_index(device.index)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Where it is emulated, it is up to 20 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return True
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    usable = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(usable and (torch.cpu._is_avx512_bf16_supported() or not is_x86))


def choose_dtype(stored: torch.dtype | None, device: torch.device) -> str:
    """bfloat16 for half-precision weights on hardware that has it. float16 would need loss scaling to train."""
    return "bfloat16" if stored in (torch.bfloat16, torch.float16) and has_bfloat16(device) else "float32"


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still allocate. Devices that report none share the host's."""
    if hasattr(module := torch.get_device_module(device), "mem_get_info"):
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or "max"
        free = min(free, int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class Speed(NamedTuple):
    """For each second. It only ever decides what time is announced."""

    operations: float
    bytes: float


def speed(device: torch.device, dtype: torch.dtype, width: int) -> Speed:
    """Of matrix products like those of a model of this width, and of copying."""
    rows, width = (512, min(width, 1024)) if device.type == "cpu" else (4096, width)
    left, right = (torch.ones(count, width, device=device, dtype=dtype) for count in (rows, 2 * width))
    block = torch.ones(8 * rows * width, device=device)
    return Speed(
        4 * rows * width**2 / _best_seconds(lambda: (left @ right.T)[0, 0].item()),
        2 * block.nbytes / _best_seconds(lambda: block.clone()[0].item()),
    )


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {(count := torch.get_num_threads())} thread{'s' * (count > 1)}"


def _best_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
