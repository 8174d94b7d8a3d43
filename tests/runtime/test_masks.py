"""The rule in a plain forward call."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import MistralForCausalLM

import hf_swa

from ..reference import Reference
from ..tiny import DEVICE, HYBRID, close, left_padded, pair, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
patterns = st.fixed_dictionaries(
    {
        "window": st.integers(1, 9),
        "sinks": st.integers(0, 5),
        "full_heads": st.sampled_from([{}, {0: [1], 2: [0, 1, 3]}]),
    }
)


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (1, 3), (4, 0), (4, 2), (40, 9)])
def test_backends_equal_reference(backend, window, sinks):
    model, reference = pair(window=window, sinks=sinks)
    ids = tokens(2, 131)
    close(hf_swa.set_backend(model, backend)(ids).logits, torch.stack([reference.logits(row) for row in ids]))


def test_without_sinks_equals_transformers_mistral():
    llama = tiny("llama", rms_norm_eps=1e-6)
    mistral = tiny("mistral", sliding_window=5, rms_norm_eps=1e-6)
    assert isinstance(mistral, MistralForCausalLM)
    mistral.load_state_dict(llama.state_dict())
    ids = tokens(2, 40)
    close(hf_swa.patch(llama, window=5, sinks=0)(ids).logits, mistral(ids).logits)


def test_first_window_plus_sinks_tokens_equal_the_original():
    ids = tokens(1, 12)
    before, after = tiny()(ids).logits[0], pair(window=5, sinks=3)[0](ids).logits[0]
    close(after[:8], before[:8])
    assert (after[8] - before[8]).abs().max() > 0.05


def test_later_tokens_leave_earlier_logits_alone():
    model, _ = pair(**HYBRID)
    ids = tokens(1, 30)
    changed = torch.cat([ids[:, :17], tokens(1, 13, seed=1)], 1)
    close(model(ids).logits[:, :17], model(changed).logits[:, :17], 1e-5)


def test_one_layer_is_influenced_by_exactly_the_window_and_the_sinks():
    model, _ = pair(window=4, sinks=2, config={"num_hidden_layers": 1, "initializer_range": 0.1})
    ids = tokens(1, 16)
    changed = (ids + torch.eye(16, dtype=torch.long, device=DEVICE)) % 97
    moved = (model(changed).logits[:, -1] - model(ids).logits[:, -1]).abs().amax(-1) > 1e-5
    assert moved.nonzero().flatten().tolist() == [0, 1, 12, 13, 14, 15]


@pytest.mark.filterwarnings("ignore:every layer already")
@pytest.mark.parametrize("own", [3, 5, 8])
@pytest.mark.parametrize(
    ("family", "flags", "sliding"),
    [
        ("mistral", {}, [0, 1, 2]),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 1}, []),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [1, 2]),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 2}, [2]),
        ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 3}, [0, 2]),
        ("qwen3_moe", {"use_sliding_window": True}, [0, 1, 2]),
        ("llama", {}, []),
    ],
)
def test_native_windows(family, flags, sliding, own):
    model, ids = tiny(family, sliding_window=own, **flags), tokens(1, 24)
    native = dict.fromkeys(sliding, own)
    close(Reference(model, 999, 0, native=native).logits(ids[0]), model(ids, use_cache=False).logits[0])
    expected = Reference(model, 5, 2, full_heads={2: [1]}, native=native).logits(ids[0])
    hf_swa.patch(model, window=5, sinks=2, full_heads={2: [1]})
    first = model(ids[:, :15])
    steps = [model(ids[:, i : i + 1], past_key_values=first.past_key_values).logits[0] for i in range(15, 24)]
    close(torch.cat([first.logits[0], *steps]), expected)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scalings(rope):
    model, reference = pair(config={"rope_parameters": {"rope_theta": 1e4, **rope}})
    ids = tokens(1, 40)
    close(model(ids).logits[0], reference.logits(ids[0]))


def test_sinks_use_the_frequencies_that_a_cast_has_rounded():
    model = hf_swa.patch(tiny(), window=4).bfloat16().float()
    reference = Reference(tiny().bfloat16().float(), 4, 4)
    ids = tokens(1, 200)
    close(model(ids).logits[0], reference.logits(ids[0]), 5e-3)


@given(patterns, st.sampled_from(["llama", "gpt2"]), st.lists(st.booleans(), min_size=60, max_size=60), st.booleans())
def test_each_padded_row_equals_its_solo_run(pattern, family, flags, short):
    model, reference = pair(family, **pattern)
    mask = torch.tensor(flags, device=DEVICE).view(3, 20)[:, : pattern["window"] if short else None]
    ids = tokens(*mask.shape)
    logits = model(ids, attention_mask=mask.long()).logits
    assert logits.isfinite().all()
    for row, real, got in zip(ids, mask, logits, strict=True):
        if real.any():
            close(got[real], reference.logits(row[real]))


@given(
    patterns,
    st.sampled_from(["llama", "gpt2"]),
    st.lists(st.integers(1, 18), min_size=2, max_size=4),
    st.sampled_from([{}, {"use_cache": False}, "ones"]),
)
def test_packed_documents_equal_separate_runs(pattern, family, lengths, extra):
    model, reference = pair(family, **pattern)
    rows = [lengths, lengths[::-1]]
    ids = tokens(2, sum(lengths))
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(DEVICE)
    logits = model(
        ids, position_ids=positions, **({"attention_mask": ids * 0 + 1} if extra == "ones" else extra)
    ).logits
    for row, sizes, got in zip(ids, rows, logits, strict=True):
        close(got, torch.cat([reference.logits(document) for document in row.split(sizes)]))


@given(patterns, st.lists(st.sampled_from([1, 1, 1, 2, 30]), min_size=24, max_size=24), st.integers(0, 23))
def test_a_forward_jump_starts_no_document(pattern, steps, cut):
    model, reference = pair(**pattern)
    ids, positions = tokens(1, 24), torch.tensor([list(itertools.accumulate(steps))], device=DEVICE) - 1
    cache, logits = None, []
    for a, b in itertools.pairwise([0, *range(cut + 1, 25)]):
        out = model(ids[:, a:b], position_ids=positions[:, a:b], past_key_values=cache)
        cache = out.past_key_values
        logits.append(out.logits[0])
    close(torch.cat(logits), reference.logits(ids[0], positions[0]), 5e-3)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype, autocast):
    model, reference = pair(config={"initializer_range": 0.1}, **HYBRID)
    ids, mask = left_padded([40, 25])
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        model = model if autocast else model.to(dtype)
        out = model.generate(
            ids, attention_mask=mask, max_new_tokens=6, return_dict_in_generate=True, output_logits=True
        )
    close(torch.stack(out.logits)[:, 1], reference.logits(out.sequences[1, 15:])[24:-1], 0.06)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for tensor in out if isinstance(out, tuple | list) else [out]:
            if isinstance(tensor, torch.Tensor):
                self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return out


@pytest.mark.parametrize(("full", "dropout"), [({}, 0.0), ({}, 0.1), (HYBRID, 0.0)])
def test_nothing_is_quadratic_in_a_padded_batch(full, dropout):
    model = pair(window=8, config={"attention_dropout": dropout}, **full)[0].train()
    ids, mask = left_padded([2000, 1500])
    with torch.enable_grad(), LargestTensor() as largest:
        model(ids, attention_mask=mask, labels=ids).loss.backward()
    assert largest.elements < 2000 * 2000 / 4


def test_base_model_and_tuple_outputs():
    model, reference = pair()
    base, ids = hf_swa.patch(copy.deepcopy(tiny().model), window=4, sinks=2), tokens(1, 20)
    hidden, cache = base.forward(ids, return_dict=False)
    close(model.lm_head(hidden)[0], reference.logits(ids[0]))
    assert cache.get_seq_length() == 20
    assert base(ids, use_cache=False).past_key_values is None
