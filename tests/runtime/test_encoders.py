"""BERT and RoBERTa."""

import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForMultipleChoice, pipeline

import hf_swa
from eval.contenders import longformer

from ..tiny import DEVICE, ENCODERS, VOCAB, close, tiny_tokenizer, tokens

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@functools.cache
def _encoder(family, auto, vocab_size):
    torch.manual_seed(0)
    options = {"vocab_size": vocab_size, "initializer_range": 0.3, "pad_token_id": 0, "max_position_embeddings": 300}
    return auto.from_config(AutoConfig.for_model(family, **SHAPE, **NO_DROPOUT, **options)).eval().to(DEVICE)


def encoder(family="bert", auto=AutoModelForMaskedLM, vocab_size=VOCAB):
    return copy.deepcopy(_encoder(family, auto, vocab_size))


def dense(model, ids, window, marked, full_head=None):
    """One text through the stock model, under a mask."""
    i = torch.arange(len(ids), device=DEVICE)
    is_global = torch.isin(i, i.new_tensor(list(marked)))
    visible = (((i[:, None] - i).abs() <= window // 2) | is_global | is_global[:, None]).repeat(1, 4, 1, 1)
    if full_head is not None:
        visible[:, full_head] = True
    return model(ids[None], attention_mask=visible).logits[0]


@given(
    st.sampled_from(ENCODERS),
    st.sampled_from(["auto", "portable"]),
    st.integers(1, 40),
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(1, 90), st.sets(st.integers(0, 89), max_size=4)), min_size=1, max_size=3),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_outputs_and_gradients_equal_a_dense_mask(family, backend, window, sinks, rows, full_head, pad_left):
    stock, full = encoder(family), {} if full_head is None else dict.fromkeys(range(2), [full_head])
    model = hf_swa.set_backend(hf_swa.patch(encoder(family), window=window, sinks=sinks, full_heads=full), backend)
    texts = [tokens(length, seed=length) for length, _ in rows]
    marked = [torch.isin(torch.arange(n), torch.tensor(list(pins), dtype=int)).to(DEVICE) for n, pins in rows]
    side = "left" if pad_left else "right"
    ids, pins = (torch.nn.utils.rnn.pad_sequence(x, True, padding_side=side) for x in (texts, marked))
    ours = model(ids, attention_mask=ids > 0, global_attention_mask=pins).logits[ids > 0]
    expected = torch.cat(
        [dense(stock, text, window, {*range(sinks), *row[1]}, full_head) for text, row in zip(texts, rows, strict=True)]
    )
    close(ours, expected)
    for logits in (ours, expected):
        logits.square().mean().backward()
    close([weight.grad for weight in model.parameters()], [weight.grad for weight in stock.parameters()])


def test_equals_transformers_longformer_on_the_same_weights(no_grad):
    model, ids = encoder("roberta").base_model, tokens(2, 200)
    ids[1, 150:], pins = 0, torch.zeros_like(ids)
    pins[0, [50, 51]] = pins[1, 7] = pins[:, 0] = 1
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "global_attention_mask": pins}
    expected = longformer(model, 16)(**inputs)[0][ids > 0]
    close(hf_swa.patch(model, window=16, sinks=1)(**inputs)[0][ids > 0], expected)


def test_saving_pipelines_other_heads_and_the_end_of_the_table(tmp_path, no_grad):
    tokenizer = tiny_tokenizer()
    tokenizer.mask_token = "</s>"
    model, ids = hf_swa.patch(encoder("roberta", vocab_size=len(tokenizer)), window=6), tokens(2, 30)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    close(hf_swa.load(tmp_path).to(DEVICE)(ids).logits, model(ids).logits)
    text = "the sun is over a </s> river"
    inputs = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
    assert pipeline("fill-mask", str(tmp_path))(text)[0]["token"] == model(inputs).logits[inputs == 2].argmax()
    assert model(tokens(1, 299)).logits.isfinite().all()
    with pytest.raises(ValueError, match="299 learned positions"):
        model(tokens(1, 300))
    chooser = encoder(auto=AutoModelForMultipleChoice)
    expected = chooser(ids[None]).logits
    close(hf_swa.patch(chooser, window=2)(ids[None], global_attention_mask=ids[None]).logits, expected)


def test_work_is_linear_in_the_length():
    model, saved = hf_swa.patch(encoder(), window=8), []
    for length in (140, 280):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):  # noqa: B023
            model(tokens(1, length))
        saved.append(sum(sizes))
    assert saved[1] < 2.05 * saved[0]


@pytest.mark.parametrize("first", [0, 1])
def test_robertas_documents_start_again_at_their_first_position(first, no_grad):
    stock, ids = encoder("roberta"), tokens(1, 20)
    positions = torch.arange(20, device=DEVICE)[None] % 10 + first
    expected = stock(ids.view(2, 10), position_ids=positions.view(2, 10)).logits.view(1, 20, -1)
    close(hf_swa.patch(stock, window=40)(ids, position_ids=positions).logits, expected)
