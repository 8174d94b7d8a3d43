"""Stock `generate` on a patched model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, TextIteratorStreamer, pipeline

from ..tiny import HYBRID, left_padded, pair, tiny, tiny_tokenizer, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
both = pytest.mark.parametrize("full", [{}, HYBRID], ids=["windowed", "hybrid"])


@both
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_left_padded_greedy_for_ten_windows(family, full):
    model, reference = pair(family, **full)
    ids, mask = left_padded([17, 1, 6])
    out = model.generate(ids, attention_mask=mask, max_new_tokens=40)
    for row, length in zip(out, [17, 1, 6], strict=True):
        assert reference.logits(row[17 - length :])[length - 1 : -1].argmax(-1).tolist() == row[17:].tolist()


@both
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 3},
        {"do_sample": True, "num_beams": 2},
    ],
)
def test_cached_equals_uncached(full, options):
    model, _ = pair(**full)
    ids, mask = left_padded([15, 4])
    outs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        outs.append(model.generate(ids, attention_mask=mask, max_new_tokens=16, use_cache=use_cache, **options))
    assert torch.equal(*outs)


@pytest.mark.parametrize("size", [1, 3, 7, 100])
@pytest.mark.parametrize("how", ["ids", "embeds", "no cache"])
def test_prefill_chunk_size_never_changes_the_output(size, how):
    model, _ = pair(full_heads={0: [1]})
    ids, mask = left_padded([40, 29, 3])
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=5)[:, -5:]
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if how == "embeds" else {"input_ids": ids}
    out = model.generate(
        **inputs, attention_mask=mask, max_new_tokens=5, prefill_chunk_size=size, use_cache=how != "no cache"
    )
    assert torch.equal(out[:, -5:], expected)


@both
@pytest.mark.parametrize("drafter", ["lookup", "stock", "patched", "itself"])
@pytest.mark.parametrize("prompt", [5, 600])
def test_drafts_longer_than_the_window_equal_greedy(full, drafter, prompt):
    model, _ = pair(**full)
    ids = tokens(1, prompt)
    if drafter == "lookup":
        options = {"prompt_lookup_num_tokens": 20}
    else:
        assistant = {"stock": tiny(), "patched": pair(window=5)[0], "itself": copy.deepcopy(model)}[drafter]
        assistant.generation_config.update(num_assistant_tokens=15, assistant_confidence_threshold=0.0)
        options = {"assistant_model": assistant}
    assert torch.equal(model.generate(ids, max_new_tokens=40, **options), model.generate(ids, max_new_tokens=40))


@both
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 3}, {"prompt_lookup_num_tokens": 8}])
def test_chat_turns_longer_than_the_window_equal_recomputing(full, options):
    model, _ = pair(**full)
    cache, history = DynamicCache(), tokens(1, 0)
    for seed in range(4):
        prompt = torch.cat([history, tokens(1, 25, seed=seed)], 1)
        turn = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "max_new_tokens": 9}
        history = model.generate(**turn, past_key_values=cache, **options)
        assert torch.equal(history, model.generate(**turn))
        assert cache.get_seq_length() == history.shape[1] - 1


def test_batched_chat_can_mask_the_filler_after_a_finished_row():
    model, _ = pair(**HYBRID)
    ids, mask = left_padded([12, 7])
    cache = DynamicCache()
    first = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=8)
    mask = torch.cat([mask, torch.ones_like(first[:, 12:])], 1)
    mask[1, -3:] = 0
    more, more_mask = left_padded([4, 10], seed=1)
    turn = {"input_ids": torch.cat([first, more], 1), "attention_mask": torch.cat([mask, more_mask], 1)}
    assert torch.equal(
        model.generate(**turn, past_key_values=cache, max_new_tokens=8), model.generate(**turn, max_new_tokens=8)
    )


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_shared_prefix_can_be_copied(options):
    model, _ = pair(**HYBRID)
    prefix = tokens(1, 20)
    cache = model(prefix).past_key_values
    for seed in (1, 2):
        ids = torch.cat([prefix, tokens(1, 6, seed=seed)], 1)
        out = model.generate(ids, past_key_values=copy.deepcopy(cache), max_new_tokens=10, **options)
        assert torch.equal(out, model.generate(ids, max_new_tokens=10, **options))


def test_pipeline_and_streamer(tmp_path):
    tokenizer = tiny_tokenizer()
    model, reference = pair(config={"vocab_size": len(tokenizer)})
    prompt = "A prompt that is longer than the window"
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    expected = reference.greedy(ids[0], 8)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for source in ({"model": model, "tokenizer": tokenizer}, {"model": str(tmp_path)}):
        out = pipeline("text-generation", **source)(prompt, max_new_tokens=8, do_sample=False, return_tensors=True)
        assert out[0]["generated_token_ids"] == expected.tolist()
    streamer = TextIteratorStreamer(tokenizer)
    model.generate(ids, max_new_tokens=8, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(expected)


def test_threads_generate_independently():
    model, _ = pair(**HYBRID)
    prompts = [tokens(1, n, seed=n) for n in (9, 30, 17, 600)]

    def run(ids):
        return model.generate(ids, max_new_tokens=20).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, prompts)) == list(map(run, prompts))
