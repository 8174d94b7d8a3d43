"""Choosing heads."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_swa
from hf_swa.adapt.passes import gated_plan, unpatched_plan, watched_plan
from hf_swa.data.sampling import sample_corpus, sample_documents
from hf_swa.planning.footprint import kv_shape

from ..tiny import DEVICE, HYBRID, close, pair, tiny, tiny_tokenizer, tokens

TOKENIZER = tiny_tokenizer()


def small(family="llama", **options):
    return tiny(
        family, **{"vocab_size": len(TOKENIZER), "initializer_range": 0.1, "max_position_embeddings": 256, **options}
    )


def test_gates_of_zero_and_one_equal_a_pattern_and_the_teacher_equals_the_original():
    model, ids, positions = pair()[0], tokens(1, 30), torch.arange(30, device=DEVICE)[None]
    gates = torch.tensor([[1.0, 1, 0, 1], [1, 1, 1, 1], [0, 0, 1, 0]])
    close(model(ids, swa_plan=gated_plan(model, positions, gates)).logits[0], pair(**HYBRID)[1].logits(ids[0]))
    close(model(ids, swa_plan=unpatched_plan(model, positions)).logits, tiny()(ids).logits)


def test_gates_see_the_rounding_and_the_teacher_does_not():
    ids, positions, gates = tokens(1, 30), torch.arange(30, device=DEVICE)[None], torch.eye(3, 4)
    model = hf_swa.patch(tiny(), window=8, kv_dtype="int4")
    hybrid = hf_swa.patch(tiny(), hf_swa.Pattern(8, 4, {0: (0,), 1: (1,), 2: (2,)}, "int4"))
    close(model(ids, swa_plan=gated_plan(model, positions, gates)).logits, hybrid(ids).logits)
    close(hybrid(ids, swa_plan=unpatched_plan(hybrid, positions)).logits, tiny()(ids).logits)


def test_a_heads_reading_of_a_repeated_passage_follows_from_the_stock_attention():
    model, stock, ids = pair()[0], tiny(), tokens(1, 30)
    model(ids, swa_plan=(plan := watched_plan(model, torch.arange(30, device=DEVICE)[None], slice(2, 14))))
    stock.set_attn_implementation("eager")
    sinks = hf_swa.get_pattern(model).sinks
    for layer, weights in enumerate(stock(ids, output_attentions=True).attentions):
        close(
            plan.attention[layer], weights[0, :, 18:, 2 + sinks : 14].unflatten(0, (4, -1)).amax((1, 2)).mean(1).cpu()
        )


@pytest.mark.parametrize(
    ("unit", "full", "heads"), [("head", 0.25, {0: (3,), 2: (0, 1)}), ("layer", 0.4, {1: (0, 1, 2, 3)})]
)
def test_it_finds_the_only_heads_that_matter(unit, full, heads, text_file):
    model = small()
    with torch.no_grad():
        for layer, block in enumerate(model.model.layers):
            for head in set(range(4)) - set(heads.get(layer, ())):
                block.self_attn.v_proj.weight[8 * head : 8 * head + 8] *= 0.01
        pattern = hf_swa.calibrate(
            model, TOKENIZER, window=16, full=full, unit=unit, data=text_file, calibration_steps=20
        )
    assert pattern == hf_swa.Pattern(16, 4, heads)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("state", ["stock", "patched", "peft"])
def test_it_leaves_the_model_and_the_random_state_as_they_were(family, state):
    model, ids = small(family), tokens(1, 30)
    if state == "patched":
        hf_swa.set_backend(hf_swa.patch(model, window=5), "portable")
    elif state == "peft":
        model = get_peft_model(model, LoraConfig(fan_in_fan_out=family == "gpt2"))
    model.train()

    def snapshot():
        flags = [(p.requires_grad, p.grad) for p in model.parameters()], [m.training for m in model.modules()]
        attachment = vars(model.base_model).get("_hf_swa")
        return model(ids).logits.tolist(), flags, attachment, model.config.to_dict(), torch.get_rng_state().tolist()

    before = snapshot()
    assert (
        hf_swa.calibrate(model, TOKENIZER, window=16, full=0.3, effort="low", calibration_steps=2).num_full_heads == 3
    )
    assert snapshot() == before


def test_stored_scores_serve_any_budget_without_running_the_model(text_file, tmp_path):
    model, path = small(), tmp_path / "scores.json"
    first = hf_swa.calibrate(model, TOKENIZER, window=16, data=text_file, calibration_steps=5, save_scores=path)
    assert json.loads(path.read_text())["format_version"] == 1
    model.to("meta")
    patterns = [hf_swa.calibrate(model, TOKENIZER, window=16, full=full, scores=path) for full in (0, 0.25, 0.5, 1)]
    assert [pattern.num_full_heads for pattern in patterns] == [0, 3, 6, 12]
    assert patterns[1] == first
    assert all(set(heads) <= set(patterns[2].full_heads[layer]) for layer, heads in first.full_heads.items())
    with pytest.raises(ValueError, match="2 layers"):
        hf_swa.calibrate(small(num_hidden_layers=2), TOKENIZER, window=16, scores=path)


@pytest.mark.parametrize(("budget", "limit"), [("100 kB", 100_000), ("0.05MiB", 52_428), (0.5, 96_000)])
def test_a_memory_budget_holds_for_the_real_cache_and_is_used_up(budget, limit, text_file):
    model = small()
    pattern = hf_swa.calibrate(
        model, TOKENIZER, 16, kv_budget=budget, kv_length=250, kv_dtype="none", data=text_file, calibration_steps=2
    )
    used = hf_swa.patch(model, pattern)(tokens(1, 250)).past_key_values.nbytes
    assert used == kv_shape(hf_swa.model_spec(model), model.config).allocated(pattern, 250)
    assert limit - 282 * 64 < used <= limit


def test_layers_with_a_narrower_window_of_their_own_take_none_of_the_budget(text_file):
    model = small("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    pattern = hf_swa.calibrate(model, TOKENIZER, window=16, data=text_file, calibration_steps=2)
    assert (list(pattern.full_heads), pattern.num_full_heads) == ([0], 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"full": 25}, "share from 0 to 1"),
        ({"effort": "huge"}, "low or medium"),
        ({"unit": "row"}, "unit must be"),
        ({"kv_budget": "1GiB"}, "kv_length"),
        ({"kv_budget": "lots", "kv_length": 100}, "a size such as"),
        ({"kv_budget": "1kB", "kv_length": 100}, "window alone takes"),
        ({"window": 252}, "at most 256 tokens"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        hf_swa.calibrate(small(), TOKENIZER, **{"window": 16, **options})


def test_weights_are_frozen_while_it_runs_and_a_slow_dtype_is_avoided(text_file, monkeypatch):
    monkeypatch.setattr("hf_swa.planning.machine.has_bfloat16", lambda _: False)
    model, seen = small().cpu().bfloat16(), set()
    model.lm_head.requires_grad_(False)
    options = {"window": 16, "data": text_file, "calibration_steps": 3}
    expected = hf_swa.calibrate(copy.deepcopy(model).float(), TOKENIZER, **options)

    def snapshot():
        return [(p.dtype, p.data_ptr(), p.requires_grad, p.sum().item()) for p in model.parameters()]

    before, layer = snapshot(), model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, _, out: seen.add((out.dtype, module.weight.requires_grad)))
    assert hf_swa.calibrate(model, TOKENIZER, **options) == expected
    assert seen == {(torch.float32, False)} and snapshot() == before
    layer.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hf_swa.calibrate(model, TOKENIZER, **options)
    assert snapshot() == before


def test_own_samples_depend_on_neither_the_batch_nor_the_count():
    model = small()
    few, more, other = (
        [document.ids.tolist() for document in sample_corpus(model, TOKENIZER, count, 60, seed, batch).train[:8]]
        for count, seed, batch in ((8, 0, 3), (12, 0, 12), (8, 1, 8))
    )
    assert few == more != other


def test_own_samples_follow_the_models_distribution():
    model, chances = small(), torch.tensor([0.6, 0.3, 0.1])
    logits = torch.full((len(TOKENIZER),), -99.0).index_copy(0, torch.tensor([10, 11, 12]), chances.log()).to(DEVICE)
    model.lm_head.register_forward_hook(lambda _, __, out: logits.expand_as(out))
    drawn = torch.tensor([ids[-50:] for ids in sample_documents(model, TOKENIZER, 64, 100, 0, 64)])
    close(drawn.flatten().bincount()[10:] / drawn.numel(), chances, 0.02)
