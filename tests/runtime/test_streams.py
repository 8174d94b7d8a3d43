"""Endless streams."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

import hf_swa
from hf_swa.evaluation.perplexity import losses
from hf_swa.evaluation.reading import Reader

from ..tiny import DEVICE, FIXTURES, close, left_padded, pair, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
LOGITS = {"return_dict_in_generate": True, "output_logits": True}
ORIGINAL = {"original_max_position_embeddings": 64, "factor": 32.0, "rope_theta": 1e4}
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
    {"rope_type": "yarn", **ORIGINAL},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
]


@pytest.mark.parametrize(
    ("family", "config"),
    [(family, None) for family in FIXTURES if family != "gpt2"] + [("llama", {"rope_parameters": x}) for x in SCALINGS],
)
def test_the_same_text_gives_the_same_logits_at_any_position(family, config):
    (model, reference), ids = pair(family, config=config), tokens(1, 30)
    for start in (4080, 10**4, 4 * 10**6, 10**8, 10**12):
        positions = torch.arange(30, device=DEVICE)[None] + start
        tolerance = 5e-3 if start > 4096 else 0.1
        first = model(ids[:, :-2], position_ids=positions[:, :-2])
        steps = [
            model(ids[:, [i]], position_ids=positions[:, [i]], past_key_values=first.past_key_values) for i in (28, 29)
        ]
        close(torch.cat([out.logits[0] for out in (first, *steps)]), reference.logits(ids[0]), tolerance)


def test_full_heads_say_once_that_they_have_passed_the_trained_length():
    short, ids = {"max_position_embeddings": 16}, tokens(1, 16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pair(config=short)[0].generate(ids, max_new_tokens=9)
        hybrid = pair(config=short, full_layers=[0])[0]
        hybrid(ids)
        assert not [each for each in caught if "trained on" in str(each.message)]
        for _ in range(2):
            hybrid.generate(ids, max_new_tokens=9)
    assert len([each for each in caught if "16 tokens that this model was trained on" in str(each.message)]) == 1


def by_the_rule(reference, ids, table):
    """Each token's logits, as docs/streams.md defines them."""
    window, sinks, text, logits = reference.window, reference.sinks, [], []
    kept = min(max(window - 1, table // 3 - sinks), table // 2 - sinks)
    for token in ids.tolist():
        text = (text[:sinks] + text[-kept:] if len(text) == table else text) + [token]
        logits.append(text)
    ends = [text for text, after in zip(logits, [*logits[1:], []], strict=True) if len(after) != len(text) + 1]
    return torch.cat(
        [reference.logits(torch.tensor(text, device=DEVICE))[(sinks + kept) * bool(i) :] for i, text in enumerate(ends)]
    )


@given(st.integers(1, 14), st.integers(0, 4), st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(1, 30))
def test_gpt2_generates_past_its_table(window, sinks, lengths, chunk):
    model, reference = pair("gpt2", window, sinks, config={"max_position_embeddings": 20})
    ids, mask = left_padded(lengths)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=23, prefill_chunk_size=chunk, **LOGITS)
    for row, length in enumerate(lengths):
        expected = by_the_rule(reference, out.sequences[row, max(lengths) - length : -1], 20)
        close(torch.stack(out.logits, 1)[row], expected[length - 1 :], 5e-3)


def test_gpt2_streams_chats_and_searches_beams_past_its_table():
    (model, reference), ids = pair("gpt2", config={"max_position_embeddings": 20}), tokens(1, 600)
    expected = by_the_rule(reference, ids[0], 20)
    streamed = torch.tensor(list(losses(Reader(model), ids[0].tolist())), device=DEVICE)
    close(streamed, torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:], reduction="none"), 5e-3)
    cache = DynamicCache()
    first = model.generate(ids[:, :15], past_key_values=cache, max_new_tokens=12)
    both = torch.cat([first, ids[:, :30]], 1)
    assert torch.equal(*(model.generate(both, max_new_tokens=9, past_key_values=x) for x in (cache, None)))
    out = model.generate(ids[:, :15], num_beams=3, max_new_tokens=25, length_penalty=0, output_scores=True, **LOGITS)
    scores = (
        by_the_rule(reference, out.sequences[0, :-1], 20).log_softmax(-1)[14:].gather(1, out.sequences[0, 15:, None])
    )
    close(out.sequences_scores[0], scores.sum(), 2e-2)


@pytest.mark.parametrize("length", [19, 25])
def test_gpt2_goes_on_after_a_call_whose_longest_row_ends_in_padding(length):
    (model, reference), cache = pair("gpt2", config={"max_position_embeddings": 20}), DynamicCache()
    ids, mask = left_padded([length + 7, 12])
    mask[0, length : length + 2] = 0
    stops, logits = [0, length, length + 2, *range(length + 3, length + 8)], []
    for a, b in zip(stops, stops[1:], strict=False):
        logits.append(model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits[0])
    close(torch.cat(logits)[mask[0] > 0], by_the_rule(reference, ids[0, mask[0] > 0], 20), 5e-3)


def test_what_cannot_go_past_the_table_says_why():
    def patched(**pattern):
        return hf_swa.patch(tiny("gpt2", max_position_embeddings=32), **{"window": 4, **pattern})

    model, ids, more = patched(), tokens(1, 30), {"max_new_tokens": 10}
    assert model(tokens(1, 32)).logits.shape[1] == 32
    for call, reason in [
        (lambda: model(tokens(1, 33)), "only generate"),
        (lambda: model.generate(ids, use_cache=False, **more), "only generate"),
        (lambda: patched(full_heads={0: [0]}).generate(ids, **more), "every head windowed"),
        (lambda: patched(window=28).generate(ids, **more), "window \\+ sinks"),
        (lambda: model.generate(inputs_embeds=model.get_input_embeddings()(ids), **more), "input_ids"),
        (lambda: model.generate(ids, global_attention_mask=ids > 50, **more), "pinned"),
        (lambda: model.generate(ids, prompt_lookup_num_tokens=3, **more), "assisted"),
        (lambda: model(ids[:, :2], position_ids=ids.new_tensor([[0, 40]]), past_key_values=DynamicCache()), "jumps"),
    ]:
        with pytest.raises(ValueError, match=f"32 learned positions.*{reason}"):
            call()
