"""Compile the Triton kernels ahead of time, without a GPU, at fifty lengths. Prints what was built, as JSON."""

import argparse
import json
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_swa.kernels import triton_backend
from hf_swa.kernels.base import Softmax
from hf_swa.kernels.parts import Anchors, Mask, Part
from hf_swa.kernels.portable import Portable
from hf_swa.models.rotary import Rotation


def launch_everything(length: int, width: int) -> None:
    """On the meta device, in the shape of Llama 3 8B."""
    backend, every = triton_backend.Triton(Portable()), slice(None)
    q, k = (torch.empty(1, length, heads, width, dtype=torch.bfloat16, device="meta") for heads in (32, 8))
    angles = torch.empty(1, length - 68, 1, width, device="meta")
    sinks = Anchors(every, (every, slice(4)), Mask(), Rotation(angles, angles))
    part, late = Part((every, slice(68, None)), (every, slice(5, None)), Mask(63, 0), [sinks]), q[:, 68:]
    out, lse = backend.part(part, late, k, k, Softmax(1.0))
    backend.part_backward(part, (out, late, k, k, out, lse), k, k, Softmax(1.0))
    where = [torch.empty(count, dtype=torch.int32, device="meta") for count in (9, 8, 9)]
    backend.decode(q[:, :1].transpose(1, 2), k.view(-1, 1, width), where, [length], 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--width", type=int, default=128)
    arguments = parser.parse_args()
    target = GPUTarget("cuda", arguments.arch, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    built: dict[str, dict[str, Any]] = {}

    def compile_only(kernel: Any, grid: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> None:
            binary = kernel.run(*args, grid=grid, warmup=True, **kwargs)
            built.setdefault(kernel.__name__, {})[binary.hash] = binary

        return run

    with (
        patch.object(triton.JITFunction, "__getitem__", compile_only),
        patch.object(triton_backend, "_has_large_shared_memory", lambda _: arguments.arch == 90),
    ):
        for step in range(50):
            launch_everything(69 + 7 * step**2, arguments.width)
    report = {
        name: {"versions": len(binaries), "shared_bytes": max(binary.metadata.shared for binary in binaries.values())}
        for name, binaries in built.items()
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
