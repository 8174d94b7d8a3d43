"""vLLM's CPU platform with the model runner that it has for Arm, as its own for x86 needs triton-cpu."""

import importlib
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

torch.cpu._is_amx_tile_supported = lambda: False  # no AMX kernel is built


class BuiltCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        importlib.import_module("vllm._C")

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    @patch("vllm.triton_utils.HAS_TRITON", True)
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
