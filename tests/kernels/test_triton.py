"""The Triton back end and graph replay. Without a GPU the kernels run in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import hf_swa
from hf_swa.runtime import graph

from ..runtime.test_training import gradients
from ..tiny import DEVICE, HYBRID, close, left_padded, pair, tokens

triton_backend = pytest.importorskip("hf_swa.kernels.triton_backend", exc_type=ModuleNotFoundError)
# On a GPU the kernels take only half precision, which needs gentler weights.
DTYPE, SPREAD, TOLERANCE = (torch.float16, 0.15, 4e-2) if DEVICE == "cuda" else (torch.float32, 0.5, 2e-3)
SMALL = {"num_hidden_layers": 1, "initializer_range": SPREAD}


def triton_pair(family="llama", window=4, sinks=2, config=SMALL, **full):
    model, reference = pair(family, window, sinks, config, **full)
    return hf_swa.set_backend(model, "triton").to(DTYPE), reference


@pytest.fixture
def calls(monkeypatch):
    """Which of the back end's methods ran."""
    names = []

    def spy(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: names.append(name) or original(*args))

    spy(triton_backend, "_launch")
    spy(triton_backend.Triton, "decode")
    return names


@settings(max_examples=8)
@given(
    st.sampled_from(["llama", "gpt2"]), st.sampled_from([1, 4, 17, 60]), st.sampled_from([0, 3, 18]), st.integers(1, 99)
)
def test_mixed_heads_padding_packing_and_a_continued_cache(family, window, sinks, cut):
    model, reference = triton_pair(family, window, sinks, full_heads={0: [1]})
    ids, mask = left_padded([100, 83])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    positions[0, 30:] -= 30
    first = model(ids[:, :cut], attention_mask=mask[:, :cut], position_ids=positions[:, :cut])
    rest = model(
        ids[:, cut:], attention_mask=mask, position_ids=positions[:, cut:], past_key_values=first.past_key_values
    )
    logits = torch.cat([first.logits, rest.logits], 1)[mask.bool()].float()
    expected = torch.cat([reference.logits(document) for document in (ids[0, :30], ids[0, 30:], ids[1, 17:])])
    close(logits, expected, TOLERANCE)
    close(
        gradients(model, logits.square().sum(0).mean()).float(),
        gradients(reference.model, expected.square().mean()),
        TOLERANCE,
    )


def test_rows_at_different_positions_share_a_launch(calls):
    model, reference = triton_pair()
    ids, positions = tokens(2, 40), torch.arange(40, device=DEVICE) * torch.tensor([[1], [3]], device=DEVICE)
    expected = torch.stack([reference.logits(*row) for row in zip(ids, positions, strict=True)])
    close(model(ids, position_ids=positions).logits.float(), expected, TOLERANCE)
    assert calls == ["_launch"]


@pytest.mark.parametrize(
    "case", ["short", "dropout", "float64", "many sinks", "pins", "partial rotary", "soft-capping"]
)
def test_where_no_kernel_applies_the_stock_back_end_computes_the_same(case, calls):
    window, sinks = {"short": (90, 4), "many sinks": (4, 70)}.get(case, (4, 2))
    family = {"partial rotary": "gpt_neox", "soft-capping": "gemma2"}.get(case, "llama")
    # So rare that nothing is dropped.
    config = {"attention_dropout": 1e-12, "initializer_range": SPREAD}
    model, reference = triton_pair(family, window, sinks, config)
    model = model.double() if case == "float64" else model.train(case == "dropout")
    ids, pins = tokens(1, 80), (9, 30) if case == "pins" else ()
    marks = torch.isin(torch.arange(80), torch.tensor(pins, dtype=torch.long))[None].to(DEVICE)
    logits = model(ids, global_attention_mask=marks).logits[0].float()
    expected = reference.logits(ids[0], pins=pins)
    close(logits, expected, TOLERANCE)
    ours = gradients(model, logits.square().mean()).float()
    close(ours, gradients(reference.model, expected.square().mean()), TOLERANCE)
    assert calls == []


class Undone(TorchDispatchMode):
    """Restores whatever was written in place."""

    def __enter__(self):
        self.written = []
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and func is not torch.ops.aten.detach_.default:
            self.written.append((args[0], args[0].clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.written):
            tensor.copy_(before)


@pytest.mark.parametrize("recorder", ["kernels", "trace"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_replayed_decoding_equals_reference(family, recorder, calls, monkeypatch):
    """On the CPU a trace stands in for the graph: it too keeps tensors by address and Python values as they were."""
    captures, capture = [], graph.capture
    if DEVICE == "cpu":
        monkeypatch.setattr(graph, "can_capture", lambda _: True)

        def capture(step, _):
            first = step()
            if recorder == "kernels":
                return first, step
            with Undone():  # a capture runs nothing
                return first, make_fx(lambda: step())()

    if recorder == "trace":
        monkeypatch.setattr(triton_backend, "applies", lambda *_: False)
    monkeypatch.setattr(graph, "capture", lambda *args: captures.append(1) or capture(*args))
    monkeypatch.setattr(graph, "EAGER_STEPS", 2)
    monkeypatch.setattr(graph, "GROWTH", 32)
    large = {"config": {"initializer_range": SPREAD}, **HYBRID}
    model, reference = triton_pair(family, 12, 3, **(large if recorder == "trace" else {"full_heads": {0: [1]}}))
    ids, mask = left_padded([20, 1])
    count = 90 if recorder == "trace" else 22
    out = model.generate(
        ids, attention_mask=mask, max_new_tokens=count, return_dict_in_generate=True, output_logits=True
    )
    logits = torch.stack(out.logits, 1)
    with torch.no_grad():
        close(logits[0], reference.logits(out.sequences[0])[19:-1], TOLERANCE)
        close(logits[1], reference.logits(out.sequences[1, 19:])[:-1], TOLERANCE)
    assert 1 <= len(captures) <= 1 + (20 + count) // 32
    assert ("decode" in calls) == (recorder == "kernels")


def test_kernels_compile_for_sm90_and_fifty_lengths_do_not_recompile():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "eval.compile_kernels"]
    report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert set(report) == {"forward", "backward_queries", "backward_keys", "split", "join"}
    for kernel in report.values():
        assert kernel["versions"] == 1
        assert kernel["shared_bytes"] <= 227 * 1024


def test_gradients_survive_offloading_that_changes_strides():
    (model, reference), ids = triton_pair(), tokens(1, 40)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        loss = model(ids).logits.float().square().mean()
    close(
        gradients(model, loss).float(), gradients(reference.model, reference.logits(ids[0]).square().mean()), TOLERANCE
    )
