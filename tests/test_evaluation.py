"""The needle grid and perplexity."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_swa
from hf_swa.data.prompts import encode
from hf_swa.evaluation.needle import DEPTHS, Question, ask, build_haystacks
from hf_swa.evaluation.perplexity import perplexity
from hf_swa.evaluation.summary import summarize

from .models import DEVICE, pair, tiny, tiny_tokenizer, tokens

TOKENIZER = tiny_tokenizer()
PROSE = encode(TOKENIZER, "~" * 50)
pytestmark = pytest.mark.usefixtures("no_grad")


@given(st.integers(90, 900), st.integers(0, 99))
def test_lengths_depths_distances_and_special_tokens_are_exact(length, seed):
    haystacks = build_haystacks(TOKENIZER, PROSE, length, 2, seed)
    assert haystacks == build_haystacks(TOKENIZER, PROSE, length, 2, seed)
    assert [question.depth for stack in haystacks for question in stack.questions] == [*DEPTHS, *DEPTHS]
    assert [question.depth for stack in haystacks if stack.control for question in stack.questions] == [*DEPTHS]
    for ids, control, questions in haystacks:
        assert len(ids) + max(len(q.cue + q.answer) for q in questions) == length
        assert [i for i, token in enumerate(ids) if token in TOKENIZER.all_special_ids] == [0]
        assert control in ([], [TOKENIZER.bos_token_id] + PROSE[:1] * (len(ids) - 1))
        for depth, cue, answer, distance in questions:
            end = len(ids + cue) - distance
            assert ids[end - len(cue + answer) : end] == cue + answer
            assert ids[:end].count(PROSE[0]) == round(depth * ids.count(PROSE[0]))


@pytest.mark.parametrize("kind", ["stock", "native window", "patched"])
def test_shared_prefix_scores_equal_one_plain_forward_each(kind):
    model = {"stock": tiny(), "native window": tiny("mistral", sliding_window=6), "patched": pair()[0]}[kind]
    ids, cue = tokens(60).tolist(), tokens(9, seed=1).tolist()
    greedy = model.generate(torch.tensor([ids + cue], device=DEVICE), max_new_tokens=4)[0, -4:].tolist()
    questions = [Question(0.0, cue, answer, 0) for answer in ([5, 6, 7], greedy, [*greedy[:3], greedy[3] ^ 1])]
    records = ask(model, ids, questions)
    assert [record["correct"] for record in records] == [False, True, False]
    for record, (_, _, answer, _) in zip(records, questions, strict=True):
        logits = model(torch.tensor([ids + cue + answer], device=DEVICE)).logits[0, -len(answer) - 1 : -1]
        assert record["log_prob"] == pytest.approx(
            logits.log_softmax(-1)[range(len(answer)), answer].sum().item(), abs=5e-3
        )


def test_perplexity_equals_the_models_own_loss():
    model, text = hf_swa.patch(tiny(initializer_range=0.1), window=4), tokens(700).tolist()
    ids = torch.tensor([[1, *text[:300]], [1, *text[300:600]]], device=DEVICE)
    labels = ids.masked_fill(torch.arange(301, device=DEVICE) <= 8, -100)
    result = perplexity(model, TOKENIZER, text, 300, 8, 4)
    assert result == {
        "value": pytest.approx(math.exp(model(ids, labels=labels).loss), rel=1e-4),
        "tokens": 584,
        "length": 300,
    }


@pytest.mark.parametrize(("before", "retained"), [([1, 1, 1, 0], 2 / 3), ([0, 0, 0, 0], None)])
def test_retention_counts_only_needles_beyond_the_window(before, retained):
    def side(far):
        records = [{"distance": 8, "correct": hit, "log_prob": 0} for hit in far]
        records.append({"distance": 7, "correct": 1, "log_prob": 0})
        return {"needle": records, "control": [], "perplexity": {"value": 1}, "kv_bytes": 1}

    summary = summarize({"pattern": {"window": 8}, "before": side(before), "after": side([1, 1, 0, 0])})
    assert (summary["retained"], summary["questions_beyond_window"]) == (retained, 4)
