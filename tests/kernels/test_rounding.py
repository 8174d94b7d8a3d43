"""The arithmetic of the rounded formats."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_swa.kernels.rounding import pack, rounded
from hf_swa.spec.rounding import BITS, vector_bytes

from ..reference import round_trip

formats = st.sampled_from(list(BITS))


@pytest.mark.parametrize("case", json.loads(Path(__file__).with_name("vllm_rounding.json").read_text()))
def test_the_bytes_are_those_that_vllm_writes(case):
    """As vLLM 0.36.0's kernels wrote them under Triton's interpreter. That misrounds fp8, which so has no case."""
    x = torch.frombuffer(bytearray.fromhex(case["float16"]), dtype=torch.float16)
    assert pack(x, case["kv_dtype"]).numpy().tobytes().hex() == case["packed"]


@given(formats, st.sampled_from([2, 6, 8, 12, 64, 80, 96, 256]), st.integers(-9, 4), st.integers(0, 99))
def test_a_round_trip_equals_the_reference_and_takes_the_counted_bytes(kv_dtype, width, power, seed):
    x = torch.randn(5, 3, width, generator=torch.Generator().manual_seed(seed)).double().transpose(0, 1) * 10.0**power
    x[0, 0], x[0, 1], x[0, 2, 1:] = 0, x[0, 1].abs(), 0
    torch.testing.assert_close(rounded(x, kv_dtype), round_trip(x, kv_dtype), rtol=1e-9, atol=1e-12 * 10.0**power)
    assert pack(x, kv_dtype).nbytes == 15 * vector_bytes(width, kv_dtype, 8)


@pytest.mark.parametrize("kv_dtype", BITS)
def test_the_gradient_passes_straight_through_and_autocast_changes_nothing(kv_dtype):
    x, grad = torch.randn(2, 4, 16).requires_grad_(), torch.randn(2, 4, 16)
    with torch.autocast("cpu"):
        y = rounded(x, kv_dtype)
    assert y.equal(rounded(x, kv_dtype)) and not y.equal(x)
    assert torch.autograd.grad(y, x, grad)[0].equal(grad)
