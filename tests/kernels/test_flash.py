"""The CUDA path. Without a GPU: values from a stand-in for the flash kernel, and the rest from fake CUDA tensors.

`pytest --flash` also runs every other test on the stand-in.
"""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

import hf_swa
from eval.contenders import SHAPES, quarter_of_heads
from hf_swa.evaluation.reading import LINEAR_SDPA
from hf_swa.kernels import flash, operators

from .. import fake_cuda, flash_stand_in
from ..runtime.test_training import gradients
from ..tiny import DEVICE, HYBRID, close, left_padded, pair, tiny, tokens
from .test_attention import attend

GENTLE, GIB = {"initializer_range": 0.1}, 2**30
without_a_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="the benchmark measures this on the card")


@pytest.fixture
def kernel():
    with flash_stand_in.on_the_cpu() if DEVICE == "cpu" else contextlib.nullcontext():
        yield


class Calls:
    """The flash kernel's, also from within our operators."""

    def __init__(self, monkeypatch):
        self.names = []
        for name in ("_forward", "_backward"):
            call = getattr(flash, name)
            monkeypatch.setattr(
                flash, name, lambda *a, call=call, name=name, **k: self.names.append(name) or call(*a, **k)
            )


@settings(max_examples=12)
@given(
    st.sampled_from(["llama", "gpt2", "gpt_neox"]),
    st.integers(1, 12),
    st.integers(0, 4),
    st.sampled_from([{}, HYBRID]),
    st.integers(1, 39),
    st.sets(st.integers(0, 24), max_size=3),
)
def test_half_precision_prefill_gradients_and_decoding(kernel, family, window, sinks, full, cut, pins):
    model, reference = pair(family, window, sinks, GENTLE, **full)
    model, (ids, mask), pins = model.half(), left_padded([44, 31]), tuple(sorted(pins))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    positions[0, 15:] -= 15
    marks, cache, logits = torch.isin(positions, positions.new_tensor(pins)), None, []
    for a, b in [(0, cut), (cut, 40), *((n, n + 1) for n in range(40, 44))]:
        inputs = {"position_ids": positions[:, a:b], "global_attention_mask": marks[:, a:b], "past_key_values": cache}
        with torch.set_grad_enabled(b <= 40):
            out = model(ids[:, a:b], attention_mask=mask[:, :b], **inputs)
        cache = out.past_key_values
        logits.append(out.logits.float())
    documents = [reference.logits(text, pins=pins) for text in (ids[0, :15], ids[0, 15:], ids[1, 13:])]
    close(torch.cat(logits, 1)[mask.bool()], torch.cat(documents), 2e-2)
    ours = gradients(model, torch.cat(logits[:2], 1)[mask[:, :40].bool()].square().sum(0).mean())
    expected = torch.cat([documents[0], documents[1][:-4], documents[2][:-4]])
    close(ours.float(), gradients(reference.model, expected.square().mean()), 2e-2)


def test_the_kernel_calls_do_not_grow_with_the_documents_and_a_mixed_layer_decodes_in_one(kernel, monkeypatch):
    model, calls = pair(config={**GENTLE, "num_hidden_layers": 1}, full_heads={0: [1]})[0].half(), Calls(monkeypatch)
    for documents in (2, 9):
        ids, mask = left_padded([20 * documents, 15 * documents])
        out = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1) % 20)
        out.logits.sum().backward()
        assert calls.names == ["_forward"] * 4 + ["_backward"] * 4  # the full head; the start, band and sinks
        calls.names.clear()
    with torch.no_grad():
        model(ids[:, :1], past_key_values=out.past_key_values)
    assert calls.names == ["_forward"]


@pytest.mark.parametrize("path", ["flash", "portable"])
def test_the_backward_pass_drops_what_the_forward_pass_dropped(kernel, path):
    """With the identity as values, the output is the weights that were kept, which gives the values' gradient."""
    torch.manual_seed(0)
    q, k, grad = torch.randn(3, 1, 2, 48, 48, device=DEVICE, dtype=torch.float16)
    v = torch.eye(48, device=DEVICE, dtype=torch.float16).repeat(1, 2, 1, 1).requires_grad_()
    pattern = hf_swa.Pattern(8, 2, {0: [1]})
    weights = attend(q, k, v, pattern, "auto" if path == "flash" else path, dropout=0.4).transpose(1, 2)
    close(torch.autograd.grad(weights, v, grad)[0], weights.mT @ grad, 1e-2)
    assert 0.3 < (weights[0, 1].tril() > 0).sum() / (48 * 49 / 2) < 0.7


def test_long_full_heads_take_cudnn_where_pytorch_prefers_it(kernel, monkeypatch):
    model, reference = pair(config={**GENTLE, "num_hidden_layers": 1}, full_heads={0: [1]})
    monkeypatch.setattr(flash, "CUDNN_KEYS", 16)
    monkeypatch.setattr(flash, "CUDNN_QUERIES", 4)
    shapes, cudnn = [], flash._cudnn
    monkeypatch.setattr(flash, "_cudnn", lambda q, k, *x: shapes.append((q.shape[1], k.shape[1])) or cudnn(q, k, *x))
    if DEVICE == "cpu":
        monkeypatch.setattr(flash, "_prefers_cudnn", lambda *_: True)
    logits, expected = model.half()(ids := tokens(1, 40)).logits[0].float(), reference.logits(ids[0])
    close(logits, expected, 2e-2)
    close(gradients(model, logits.square().mean()).float(), gradients(reference.model, expected.square().mean()), 2e-2)
    close(model(ids[:, 33:], past_key_values=model(ids[:, :33]).past_key_values).logits[0].float(), expected[33:], 2e-2)
    assert DEVICE == "cuda" or shapes == [(40, 40), (33, 33), (8, 16), (8, 16)]


def llama_8b(dtype=torch.bfloat16, layers=32):
    config = AutoConfig.for_model(
        **SHAPES["Llama-3-8B shape"] | {"num_hidden_layers": layers}, max_position_embeddings=2**21
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def on_card(model):
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held.update(
                {name: torch.empty(x.shape, dtype=x.dtype, device="cuda") for name, x in held.items() if x is not None}
            )
    return model


def integers(*shape):
    return torch.ones(shape, dtype=torch.int64, device="cuda")


@without_a_gpu
@pytest.mark.parametrize("share", ["window", "hybrid"])
def test_the_8b_shape_reads_128k_tokens_in_little_more_than_its_cache(share, monkeypatch):
    """Four layers stand for the 32, as each frees what it used; the cache is counted eight times."""
    model = llama_8b(layers=4)
    monkeypatch.setattr(flash, "_prefers_cudnn", lambda *_: True)
    hf_swa.patch(model, window=4096, full_heads=quarter_of_heads(model.config) if share == "hybrid" else None)
    with fake_cuda.card() as card:
        on_card(model)
        weights = card.clear()
        out = model(integers(1, 2**17), attention_mask=integers(1, 2**17), logits_to_keep=1)
        cache = out.past_key_values.nbytes
    assert (out.logits.shape, out.logits.dtype, out.logits.device.type) == ((1, 1, 128256), torch.bfloat16, "cuda")
    assert "_flash_attention_forward" in card.calls
    assert ("_scaled_dot_product_cudnn_attention" in card.calls) == (share == "hybrid")
    assert cache * 8 / GIB == pytest.approx(0.5 if share == "window" else 4.5, rel=0.01)
    assert 0.3 * GIB < card.peak - weights - cache < 0.9 * GIB


@without_a_gpu
@pytest.mark.parametrize("kind", ["growing", "static"])
@pytest.mark.parametrize(("given", "kv_dtype"), [((), None), (("attention_mask", "position_ids"), None), ((), "int4")])
def test_a_step_reads_nothing_back_and_calls_one_kernel_a_layer(kind, given, kv_dtype):
    """Rounded heads take no flash kernel."""
    model = hf_swa.patch(llama_8b(layers=3), window=64, full_heads={0: [1, 5], 2: range(8)}, kv_dtype=kv_dtype)
    cache = StaticCache(model.config, 400) if kind == "static" else None
    with fake_cuda.card() as card:
        mask = (torch.arange(100, device="cuda") >= integers(2, 1).cumsum(0) * 9).long()
        cache = on_card(model)(integers(2, 100), attention_mask=mask, past_key_values=cache).past_key_values
        assert card.reads
        for step in range(40):  # the storage grows on the way
            mask = torch.cat([mask, integers(2, 1)], 1)
            inputs = {"attention_mask": mask, "position_ids": integers(2, 1) + 99 + step}
            card.clear()
            model(integers(2, 1), past_key_values=cache, **{name: inputs[name] for name in given})
            assert (card.reads, card.calls.count("_flash_attention_forward")) == (0, 2 if kv_dtype else 3)


@without_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_both_passes_on_padded_32k_rows_are_linear_in_memory(dtype, monkeypatch):
    model, calls, operator = hf_swa.patch(llama_8b(dtype, 1), window=4096, full_heads={0: [1, 5]}), [], operators.attend
    monkeypatch.setattr(operators, "attend", lambda *args: calls.append((args, out := operator(*args))) or out)
    monkeypatch.setattr("hf_swa.kernels.portable.MOST_SCORES", 2**28)  # fewer blocks to go through
    with fake_cuda.card() as card:
        mask = torch.arange(2**15, device="cuda") >= integers(2, 1).cumsum(0) * 1000
        on_card(model).model(integers(2, 2**15), attention_mask=mask, use_cache=False)
        ((arguments, results),) = calls
        before = card.clear()
        dq, dk, dv = operators.attend_backward(results[0], *results, *arguments)
    assert [(x.shape, x.dtype, x.is_cuda) for x in (dq, dk)] == [((2, 2**15, n, 128), dtype, True) for n in (32, 8)]
    assert ("_flash_attention_backward" in card.calls) == (dtype in flash.DTYPES)
    assert card.peak - before < 14 * dq.nbytes  # the scores of the full heads alone would be 64 times that


def test_evaluation_hands_a_stock_model_no_grouped_queries_that_a_card_would_compute_densely(monkeypatch, no_grad):
    model, ids, sdpa, heads = tiny(), tokens(1, 20), torch.nn.functional.scaled_dot_product_attention, []
    expected = model(ids).logits
    model.set_attn_implementation(LINEAR_SDPA)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(flash, "DTYPES", ())
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda *x, **y: heads.append(x[1].shape[1]) or sdpa(*x, **y)
    )
    cache = model(ids[:, :9]).past_key_values
    close(model(ids[:, 9:], past_key_values=cache).logits, expected[:, 9:])
    assert heads == [8] * 6
