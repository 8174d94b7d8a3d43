"""Compile the Triton kernels ahead of time, without a GPU, at fifty lengths. Prints what was built, as JSON."""

import argparse
import json
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_swa.attention import triton_backend
from hf_swa.attention.base import Anchors
from hf_swa.pattern import Rule
from hf_swa.rotary import Turn


def launch_everything(length: int, width: int) -> None:
    """On the meta device, in the shape of Llama 3 8B."""
    rule, backend = Rule(64, 4), triton_backend.Triton()
    q = torch.empty(1, 8, 4, length, width, dtype=torch.bfloat16, device="meta", requires_grad=True)
    k = q[:, :, 0]
    late = torch.empty(1, 1, 1, length - 68, width, device="meta")
    out = backend.attend(q, k, k, rule, 0, [Anchors(k[:, :, :4], k[:, :, :4], Turn(late, late))], 1.0, 0.0)
    out.backward(torch.empty_like(out))
    turn = torch.empty(1, 1, 4, width, device="meta")
    backend.decode(q[:, :, :, 0], k, k, q.new_empty(1, 1, 1, length), Turn(turn, turn), 1.0)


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
