"""Pinned tokens in causal models."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PromptTuningConfig, get_peft_model
from transformers import DynamicCache, Trainer, TrainingArguments

import hf_swa

from ..tiny import DEVICE, HYBRID, close, left_padded, pair, tiny, tokens

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def marks(ids, *rows):
    mask = torch.zeros_like(ids)
    for row, columns in zip(mask, rows, strict=True):
        row[list(columns)] = 1
    return mask


@given(
    st.sampled_from(["llama", "gpt2"]),
    st.sampled_from(["auto", "portable"]),
    st.integers(1, 6),
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(1, 70), st.sets(st.integers(0, 69), max_size=5)), min_size=1, max_size=3),
    st.integers(1, 20),
)
@torch.no_grad()
def test_pruned_prefill_and_decoding_equal_the_reference(family, backend, window, sinks, rows, chunk):
    model, reference = pair(family, window, sinks)
    ids, mask = left_padded([length for length, _ in rows])
    pins = [sorted(pin for pin in pins if pin < length) for length, pins in rows]
    pinned = marks(ids, *([pin - length for pin in each] for each, (length, _) in zip(pins, rows, strict=True)))
    inputs = {"attention_mask": mask, "global_attention_mask": pinned}
    out = hf_swa.set_backend(model, backend).generate(
        ids, **inputs, max_new_tokens=8, prefill_chunk_size=chunk, **LOGITS
    )
    for row, (length, _) in enumerate(rows):
        expected = reference.logits(out.sequences[row, -length - 8 :], pins=pins[row])
        close(torch.stack(out.logits, 1)[row], expected[length - 1 : -1], 5e-3)


def test_a_pin_is_seen_for_ever_in_constant_memory(no_grad):
    model, ids = pair(config={"num_hidden_layers": 1, "initializer_range": 0.1})[0], tokens(1, 3000)
    other = ids.index_fill(1, ids.new_tensor([9]), 0)
    assert torch.equal(*(model(x, logits_to_keep=1).logits for x in (ids, other)))
    a, b, short = (model(x, global_attention_mask=marks(x, [9]), logits_to_keep=1) for x in (ids, other, ids[:, :99]))
    assert (a.logits - b.logits).abs().max() > 0.01
    assert a.past_key_values.nbytes == short.past_key_values.nbytes


def test_turns_beams_drafts_and_rollback(no_grad):
    (model, reference), ids = pair(**HYBRID), tokens(1, 12).repeat(1, 2)
    options = {"global_attention_mask": marks(ids, [5, 6, 23]), "max_new_tokens": 12}
    first = model.generate(ids, past_key_values=(cache := DynamicCache()), **options)
    assert torch.equal(first[0], reference.greedy(ids[0], 12, (5, 6, 23)))
    for drafts in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": tiny(seed=1)}, {"assistant_model": pair()[0]}):
        assert torch.equal(model.generate(ids, **options, **drafts, prefill_chunk_size=7), first)
    assert torch.equal(*(model.generate(ids, num_beams=3, use_cache=use, **options) for use in (True, False)))
    both = torch.cat([first, tokens(1, 9, seed=1)], 1)
    with pytest.raises(ValueError, match="already read without a pin"):
        model.generate(both, past_key_values=cache, global_attention_mask=marks(both, [7]), max_new_tokens=1)
    second = model.generate(both, past_key_values=cache, global_attention_mask=marks(both, [5, 38]), max_new_tokens=6)
    assert torch.equal(second[0], reference.greedy(both[0], 6, (5, 6, 23, 38)))
    model(ids[:, :1], past_key_values=cache, global_attention_mask=ids[:, :1])
    cache.crop(-1)
    text = torch.cat([second[0, :-1], ids[0]])
    close(model(ids, past_key_values=cache).logits[0], reference.logits(text, pins=(5, 6, 23, 38))[-24:], 5e-3)


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_training_on_packed_documents(backend):
    (model, reference), ids = pair(config={"initializer_range": 0.2}, **HYBRID), tokens(1, 40)
    hf_swa.set_backend(model, backend).train().gradient_checkpointing_enable()
    positions = torch.arange(40, device=DEVICE)[None] % 22
    ours = model(ids, position_ids=positions, global_attention_mask=marks(ids, [3, 9, 26])).logits[0]
    expected = torch.cat([reference.logits(ids[0, :22], pins=(3, 9)), reference.logits(ids[0, 22:], pins=(4,))])
    for logits in (ours, expected):
        logits.square().mean().backward()
    close(
        [weight.grad for weight in model.parameters()], [weight.grad for weight in reference.model.parameters()], 1e-4
    )


def test_the_trainer_keeps_the_column(tmp_path):
    model, ids = pair(config={"initializer_range": 0.2})[0], tokens(1, 30).cpu()
    row = {"input_ids": ids[0], "labels": ids[0], "global_attention_mask": marks(ids, [5, 6])[0]}
    loss = Trainer(model, TrainingArguments(tmp_path), eval_dataset=[row]).evaluate()["eval_loss"]
    inputs = {name: value[None].to(model.device) for name, value in row.items()}
    assert loss == pytest.approx(model(**inputs).loss.item(), abs=1e-5)
    assert loss != pytest.approx(model(**inputs | {"global_attention_mask": None}).loss.item(), abs=1e-3)
    assert "global_attention_mask" not in inspect.signature(hf_swa.unpatch(model).forward).parameters


def test_too_many_pins_and_a_wrong_shape_are_refused_and_spare_the_cache(no_grad):
    model, ids = pair()[0], tokens(1, 2100)
    cache = model(ids[:, :9]).past_key_values
    with pytest.raises(ValueError, match="the most is 2048"):
        model(ids, past_key_values=cache, global_attention_mask=ids, logits_to_keep=1)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="global_attention_mask has shape"):
            call(ids[:, :9], global_attention_mask=ids[:, :8])
    close(model(ids[:, 9:20], past_key_values=cache).logits, model(ids[:, :20]).logits[:, 9:])


def test_pins_reach_only_the_prompt_that_they_were_given_for(no_grad):
    (model, reference), ids, negative = pair(), tokens(1, 20), tokens(1, 20, seed=1)
    options = {"global_attention_mask": marks(ids, [8, 9]), "max_new_tokens": 1}
    guided = {"guidance_scale": 2.0, "negative_prompt_ids": negative, "output_scores": True}
    own, other = (reference.logits(x[0], pins=p)[-1].log_softmax(-1) for x, p in ((ids, (8, 9)), (negative, ())))
    close(model.generate(ids, **options, **guided, **LOGITS).scores[0][0], 2 * own - other, 1e-2)
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6))
    with pytest.raises(ValueError, match="covers 20 tokens.*has 26"):
        tuned.generate(input_ids=ids, **options)
