"""The attention function by itself, outside any model."""

import pytest
import torch

from eval.cases import attention_layer
from hf_swa import Pattern
from hf_swa.kernels.backends import BACKENDS

from ..reference import dense_attention
from ..tiny import DEVICE, close


def attend(q, k, v, pattern, backend, **options):
    return attention_layer(pattern, k, backend)(q, k, v, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_worked_example(backend):
    q, k, v = torch.tensor([[1.0, 2, 1, 3], [1, 1, 2, 1], [10, 20, 30, 40]], device=DEVICE).view(3, 1, 1, 4, 1)
    out = attend(q, k, v, Pattern(window=2, sinks=0), backend)
    assert out.flatten().tolist() == pytest.approx([10, 15, 27.3106, 30.4743], abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize("width", [64, 80, 96, 128, 256])
def test_outputs_and_gradients_at_any_head_width(backend, dtype, tolerance, width):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 75, width, dtype=dtype, device=DEVICE, requires_grad=True) for heads in (4, 2, 2))
    out = attend(q, k, v, Pattern(window=7, sinks=3, full_heads={0: [1]}), backend)[0]
    heads = [
        dense_attention(q[0, h], k[0, h // 2], v[0, h // 2], 7 if h < 2 else None, 3, width**-0.5) for h in range(4)
    ]
    expected, grad = torch.stack(heads, 1).to(dtype), torch.randn_like(out)
    close(out, expected, tolerance)
    close(torch.autograd.grad(out, (q, k, v), grad), torch.autograd.grad(expected, (q, k, v), grad), tolerance)


def test_dropout_drops_single_weights_of_window_and_sinks_and_rescales_the_rest():
    torch.manual_seed(0)
    q, k = torch.randn(2, 40, 1, 48, 48, device=DEVICE)
    identity = torch.eye(48, device=DEVICE).expand(40, 1, -1, -1)  # so the output is the weights
    weights, dropped = (attend(q, k, identity, Pattern(8, 2), "auto", dropout=p)[:, :, 0] for p in (0.0, 0.25))
    close(dropped, weights * (dropped > 0) / 0.75, 1e-5)
    for keys in (slice(0, 2), slice(2, None)):
        visible = weights[:, 10:, keys] > 0
        assert (dropped[:, 10:, keys][visible] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("option", "name"), [("softcap", "soft-capping"), ("position_bias", "ALiBi")])
def test_features_that_we_do_not_compute_are_refused(option, name):
    x = torch.zeros(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=name):
        attend(x, x, x, Pattern(2), "auto", **{option: 30.0})
