"""PyTorch's own tools on a patched model: compile, export and DataParallel."""

import copy
import inspect
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from transformers import CompileConfig, DynamicCache, StaticCache

import hf_swa

from ..tiny import DEVICE, HYBRID, close, left_padded, pair, tokens
from .test_encoders import encoder
from .test_training import gradients

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
ONE_LAYER = {"config": {"num_hidden_layers": 1}, "full_heads": {0: [1]}}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled_decode(backend):
    config = CompileConfig(fullgraph=True, backend=backend, mode=None if DEVICE == "cpu" else "reduce-overhead")
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def check_generated(out, reference, lengths, pins=((), (), ())):
    for row, length in enumerate(lengths):
        expected = reference.logits(out.sequences[row, max(lengths) - length : -1], pins=pins[row])
        close(torch.stack(out.logits, 1)[row], expected[length - 1 :], 5e-3)


def operators(graph):
    return [str(node.target) for node in graph.graph.nodes if re.match(r"hf_swa\.(attend|decode)", str(node.target))]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_fullgraph_after_an_eager_call_with_one_operator_a_layer_for_fifty_lengths(family, no_grad):
    (model, reference), counter = pair(family, **HYBRID), CompileCounterWithBackend("eager")
    model.generate(tokens(1, 9), max_new_tokens=2)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for length in range(3, 53):
        ids, mask = left_padded([length, length // 2])
        out = compiled(ids, attention_mask=mask)
    close(out.logits[0], reference.logits(ids[0]))
    close(out.logits[1, 26:], reference.logits(ids[1, 26:]))
    assert counter.frame_count <= 3
    assert len(operators(counter.graphs[-1])) == 3
    more = tokens(2, 5, seed=1)
    expected = reference.logits(torch.cat([ids[1, 26:], more[1]]))[-5:]
    for each in (model, compiled):
        close(each(more, past_key_values=copy.deepcopy(out.past_key_values)).logits[1], expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_fullgraph_training_on_packed_documents_with_pins(checkpointing):
    (model, reference), ids = pair(**HYBRID), tokens(1, 40)
    if checkpointing:
        model.gradient_checkpointing_enable()
        for layer in model.model.layers:  # Transformers' wrapper for Hub kernels stops a stock model's graph here too
            layer.self_attn.__class__ = type(
                "Plain", (type(layer.self_attn),), {"forward": inspect.unwrap(type(layer.self_attn).forward)}
            )
    positions = torch.arange(40, device=DEVICE)[None] % 22
    compiled = torch.compile(model.train(), backend="aot_eager", fullgraph=True)
    logits = compiled(ids, position_ids=positions, global_attention_mask=positions == 9).logits[0]
    expected = torch.cat([reference.logits(document, pins=(9,)) for document in ids[0].split(22)])
    close(logits, expected)
    close(gradients(model, logits.square().mean()), gradients(reference.model, expected.square().mean()))


def test_layers_compiled_one_by_one_share_their_graphs(no_grad):
    (model, reference), counter = pair(config={"num_hidden_layers": 12}, **HYBRID), CompileCounterWithBackend("eager")
    for layer in model.model.layers:
        layer.compile(backend=counter)
    check_generated(model.generate(tokens(1, 12), max_new_tokens=3, **LOGITS), reference, [12])
    assert 0 < counter.frame_count < 12


def test_longer_static_caches_need_one_more_graph_in_all(no_grad):
    (model, reference), counter = pair(**ONE_LAYER), CompileCounterWithBackend("eager")
    options = compiled_decode(lambda *args, **_: counter(*args))
    for length in (14, 30, 50, 70):
        check_generated(model.generate(tokens(1, length), max_new_tokens=4, **options, **LOGITS), reference, [length])
    assert counter.frame_count == 2
    with pytest.raises(hf_swa.UnsupportedError, match="assisted decoding with a static cache"):
        model.generate(tokens(1, 9), past_key_values=StaticCache(model.config, 32), prompt_lookup_num_tokens=3)


def test_fullgraph_encoder(no_grad):
    model, (ids, mask) = hf_swa.patch(encoder("roberta"), window=6), left_padded([30, 17])
    expected = model(ids, attention_mask=mask).logits
    close(torch.compile(model, backend="eager", fullgraph=True)(ids, attention_mask=mask).logits, expected)


def test_generate_with_a_compiled_forward_and_a_growing_cache(no_grad):
    model, reference = pair(**ONE_LAYER)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    for lengths in ([9, 3], [30, 14], [50, 2]):
        ids, mask = left_padded(lengths)
        check_generated(model.generate(ids, attention_mask=mask, max_new_tokens=70, **LOGITS), reference, lengths)


@pytest.mark.parametrize("kind", [DynamicCache, StaticCache])
def test_an_empty_stock_cache_can_be_given_to_a_compiled_model(kind, no_grad):
    (model, reference), ids = pair(**ONE_LAYER), tokens(1, 20)
    cache = DynamicCache() if kind is DynamicCache else StaticCache(model.config, 20)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    logits = [compiled(part, past_key_values=cache).logits[0] for part in ids.split([16, 1, 1, 2], 1)]
    close(torch.cat(logits), reference.logits(ids[0]))
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_static_cache_decodes_in_one_graph_for_all_steps_and_prompts(family, no_grad):
    (model, reference), counter = pair(family, **HYBRID), CompileCounterWithBackend("eager")
    options = compiled_decode(lambda *args, **_: counter(*args))  # the config would copy the counter
    for lengths in ([17, 1], [3, 5]):
        ids, mask = left_padded(lengths)
        out = model.generate(ids, attention_mask=mask, max_new_tokens=30, **options, **LOGITS)
        check_generated(out, reference, lengths)
    assert counter.frame_count == 1
    assert len(operators(counter.graphs[0])) == 3
    assert out.past_key_values.get_seq_length() == 34


def test_inductor_on_a_prompt_and_on_static_steps_with_pins(no_grad):
    (model, reference), (ids, mask) = pair(**ONE_LAYER), left_padded([17, 6])
    pins = torch.zeros_like(ids).index_fill(1, ids.new_tensor([14]), 1)
    inputs = {"attention_mask": mask, "global_attention_mask": pins}
    out, (code,) = run_and_get_code(
        model.generate, ids, **inputs, max_new_tokens=12, **compiled_decode("inductor"), **LOGITS
    )
    shape = tuple(out.past_key_values.stores.each()[0].entries.shape)
    assert str(shape) in code and not re.search(rf"empty_strided_\w+\({re.escape(str(shape))}", code)  # no copy of it
    check_generated(out, reference, [17, 6], [(14,), (3,)])
    close(torch.compile(model, fullgraph=True)(ids, **inputs, use_cache=False).logits[:, -1], out.logits[0])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_program_takes_any_length_and_padding(family, strict, tmp_path, no_grad):
    (model, reference), (ids, mask) = pair(family, **HYBRID), left_padded([9, 9])
    length = {1: torch.export.Dim("length", min=2, max=1000)}
    shapes = {"input_ids": length, "attention_mask": length}
    program = torch.export.export(model, (ids,), {"attention_mask": mask}, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    ids, mask = left_padded([40, 23])
    logits = torch.export.load(tmp_path / "model.pt2").module()(ids, attention_mask=mask).logits
    close(logits[0], reference.logits(ids[0]))
    close(logits[1, 17:], reference.logits(ids[1, 17:]))
    assert len(operators(program)) == 3


def test_the_operators_pass_pytorchs_own_checks(monkeypatch):
    from hf_swa.kernels import operators

    calls, attend = [], operators.attend
    monkeypatch.setattr(operators, "attend", lambda *args: calls.append(args) or attend(*args))
    model, (ids, mask) = pair(**ONE_LAYER)[0], left_padded([20, 13])
    model(ids, past_key_values=model(ids, attention_mask=mask).past_key_values)
    for q, k, v, past, *rest in calls:
        leaves = [x.detach().requires_grad_() for x in (q, k, v, *past)]
        assert set(torch.library.opcheck(attend, (*leaves[:3], leaves[3:], *rest)).values()) == {"SUCCESS"}
    assert len(calls) == 2


@pytest.fixture
def two_devices(monkeypatch):
    """`nn.DataParallel`'s own scatter, replicas, threads and gather; only the copies between devices are stand-ins."""
    from torch.nn.parallel import _functions

    monkeypatch.setattr(_functions.Scatter, "apply", lambda devices, _, dim, x: x.chunk(2, dim))
    monkeypatch.setattr(
        _functions.Gather, "apply", lambda _, dim, *xs: torch.cat([torch.atleast_1d(x) for x in xs], dim)
    )
    monkeypatch.setattr(_functions.Broadcast, "apply", lambda devices, *xs: [x.clone() for _ in devices for x in xs])
    monkeypatch.setattr(torch.nn.parallel.comm, "broadcast_coalesced", lambda xs, _: [[x.clone() for x in xs]] * 2)

    def wrap(model):
        parallel = torch.nn.DataParallel(model)
        parallel.device_ids, parallel.output_device, parallel.dim, parallel.src_device_obj = [0, 1], 0, 0, model.device
        parallel.parallel_apply = lambda replicas, *inputs: [
            replica(*args, **kwargs) for replica, args, kwargs in zip(replicas, *inputs, strict=True)
        ]
        return parallel

    return wrap


def test_data_parallel_outputs_and_gradients(two_devices):
    (model, reference), (ids, mask) = pair(**HYBRID), left_padded([20, 20, 13, 7])
    model.model.norm.register_forward_hook(lambda module, *_: used.append(module))
    parallel, used = two_devices(model.train()), []
    logits = parallel(ids, attention_mask=mask).logits[mask.bool()]
    expected = torch.cat([reference.logits(row[real]) for row, real in zip(ids, mask.bool(), strict=True)])
    close(logits, expected)
    close(gradients(model, logits.square().mean()), gradients(reference.model, expected.square().mean()))
    assert len({model.model.norm, *used}) == 3
    with pytest.raises(hf_swa.UnsupportedError, match="DataParallel"):
        parallel(ids, use_cache=True)
