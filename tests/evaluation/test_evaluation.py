"""Scoring, perplexity, cost and statistics."""

import math
from unittest.mock import ANY

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import AutoConfig, AutoModelForCausalLM

import hf_swa
from hf_swa.data.haystack import Item, Question
from hf_swa.data.prompts import encode
from hf_swa.data.tasks import Design
from hf_swa.evaluation.cost import cost
from hf_swa.evaluation.grid import Grid
from hf_swa.evaluation.perplexity import by_position, perplexity
from hf_swa.evaluation.reading import Reader
from hf_swa.evaluation.results import interval
from hf_swa.evaluation.scoring import answer_logits, grade, score

from ..tiny import DEVICE, HYBRID, VOCAB, close, pair, stock, tiny, tiny_tokenizer, tokens

TOKENIZER = tiny_tokenizer()
pytestmark = pytest.mark.usefixtures("no_grad")
MAMBA = AutoConfig.for_model("mamba", vocab_size=VOCAB, hidden_size=16, num_hidden_layers=1)
MODELS = {
    "stock": stock(),
    "native window": tiny("mistral", sliding_window=6),
    "patched": pair()[0],
    "hybrid": pair(**HYBRID)[0],
    "linear attention": tiny("qwen3_5_text"),
    "no KV cache": AutoModelForCausalLM.from_config(MAMBA).eval().to(DEVICE),
}


@given(st.sampled_from(list(MODELS)), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=6))
def test_shared_prefixes_give_the_logits_of_one_plain_forward_each(kind, changes):
    model, trunk, questions = MODELS[kind], tokens(121).tolist(), []
    for place, token in changes:
        prompt = trunk[: 40 * place] + [token] + trunk[40 * place + 1 :]
        questions.append(Question("needle", prompt, [5, 6, 7][token:], [], []))
    found = dict(answer_logits(Reader(model), questions))
    for index, (_, prompt, answer, *_) in enumerate(questions):
        close(
            found[index], model(torch.tensor([prompt + answer], device=DEVICE)).logits[0, -len(answer) - 1 : -1], 5e-3
        )


def test_a_shared_text_is_read_once(monkeypatch):
    monkeypatch.setattr("hf_swa.evaluation.reading.STEP", 64)
    model, read, trunk = tiny(), [], tokens(400).tolist()
    reader = Reader(model)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    questions = [Question("needle", trunk[:at] + [0] + trunk[at:], [5], [], []) for at in (200, 398, 399, 400)]
    found = dict(answer_logits(reader, questions))
    assert sum(read) < 400 + 200 + 12
    close(found[0][0], model(torch.tensor([questions[0].prompt], device=DEVICE)).logits[0, -1])


def logits_for(*rankings):
    logits = torch.zeros(len(rankings), len(TOKENIZER))
    for row, ranking in zip(logits, rankings, strict=True):
        row[list(ranking)] = 9.0 - torch.arange(len(ranking))
    return logits


def test_an_item_is_right_if_it_beats_every_wrong_token():
    items = [Item(range(0, 1), 0.0, 9), Item(range(1, 3), 1.0, 2)]
    ordered = Question("needle", [], [5, 6, 7], items, [])
    logits = logits_for([6, 5], [6], [7])
    assert [record["correct"] for record in grade(ordered, logits, None)] == [0, 1]
    assert grade(ordered, logits, None)[1]["log_prob"] == pytest.approx(
        2 * logits[1].log_softmax(0)[6].item(), abs=1e-3
    )
    unordered = ordered._replace(rivals=[(0, 6)])
    assert [record["correct"] for record in grade(unordered, logits, None)] == [1, 1]
    assert [record["correct"] for record in grade(unordered, logits_for([6, 8, 5], [6], [8]), None)] == [0, 0]


@pytest.mark.parametrize(("reply", "invented"), [(" 99", True), (" un", False), ("n12", False)])
def test_a_number_in_reply_to_an_absent_fact_is_an_invention(reply, invented):
    answer, said = (TOKENIZER.encode(text, add_special_tokens=False) for text in (" 12", reply))
    records = grade(Question("refusal", [], answer, [], []), logits_for(*([token] for token in said)), TOKENIZER)
    assert records == [{"invented": invented}]


class Parrot:
    """A reader whose model, after any prompt, says `reply` and then has no more ideas."""

    def __init__(self, prompt, reply, done=()):
        self.prompt, self.reply, self.done = prompt, reply, list(done)

    def fork(self):
        return Parrot(self.prompt, self.reply, self.done)

    def read(self, ids, keep):
        self.done += ids
        script, ends = self.prompt + encode(TOKENIZER, self.reply), range(len(self.done) - keep + 1, len(self.done) + 1)
        return logits_for(*(script[end : end + 1] if self.done[:end] == script[:end] else [0] for end in ends))


@pytest.mark.parametrize(
    ("task", "reply", "correct"),
    [
        ("multikey", " {0}.", [1]),
        ("multikey", " **{0}**.", [1]),
        ("multikey", ' "{0}"', [1]),
        ("multikey", " **1**", [0]),
        ("multiquery", " **{0}**, **{1}**", [1, 1]),
        ("multiquery", " **{0}, {1}**", [1, 1]),
        ("multivalue", " **{0}**, **{1}**", [1, 1]),
        ("multivalue", " **{0}, {1}**", [1, 1]),
        ("multiquery", " `{0}`, `1`", [1, 0]),
    ],
)
def test_an_answer_in_bold_or_quotes_is_graded_by_what_it_says(task, reply, correct):
    grid = Grid(TOKENIZER, Design((0.0, 1.0), 0, 2, None, 16, []), False, 0, 400)
    question, *others = grid.questions(task, 400, 1, [9])
    values = TOKENIZER.decode(question.answer).strip().split(", ")
    records = score(Parrot(question.prompt, reply.format(*values)), TOKENIZER, [question])
    assert [record["correct"] for _, record in records] == correct
    assert [record["log_prob"] > -1 for _, record in records] == correct
    if task == "multikey":
        refusal = others[-1]
        assert score(Parrot(refusal.prompt, reply.format(*values)), TOKENIZER, [refusal])[0][1] == {"invented": True}


def test_perplexity_equals_the_models_own_loss():
    model, text = hf_swa.patch(tiny(initializer_range=0.1), window=4), tokens(1500).tolist()
    ids = torch.tensor([[1, *text[:700]], [1, *text[700:1400]]], device=DEVICE)
    labels = ids.masked_fill(torch.arange(701, device=DEVICE) <= 8, -100)
    assert perplexity(Reader(model), TOKENIZER, text, 700, 8, 4) == {
        "value": pytest.approx(math.exp(model(ids, labels=labels).loss), rel=1e-4),
        "tokens": 1384,
        "length": 700,
        "stretches": ANY,
    }
    points = by_position(Reader(model), TOKENIZER, text, 700)
    losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    assert [point["position"] for point in points] == [256, 512, 700]
    assert [p["perplexity"] for p in points] == pytest.approx([x.mean().exp().item() for x in losses.split(256)], 1e-4)


def test_cost_follows_the_real_cache():
    full, windowed = ([cost(Reader(MODELS[kind]), [3] * n) for n in (1000, 2000)] for kind in ("stock", "patched"))
    assert [each["kv_bytes"] for each in full] == [n * 3 * 4 * 8 * 2 * 4 for n in (1000, 2000)]
    assert windowed[0]["kv_bytes"] == windowed[1]["kv_bytes"] < full[0]["kv_bytes"] / 50
    assert full[1]["peak_bytes"] > full[0]["peak_bytes"] > full[0]["kv_bytes"]
    assert windowed[1]["peak_bytes"] < full[1]["peak_bytes"] / 2
    assert cost(Reader(MODELS["no KV cache"]), [3] * 20)["kv_bytes"] is None


def test_the_interval_is_students_over_texts():
    values = [0.3, -1.2, 0.8, 2.0, 0.1]
    records = [{"length": 1, "sample": i, "x": x + noise} for i, x in enumerate(values) for noise in (-5, 5)]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval(records, lambda record: record["x"]) == pytest.approx(
        {"mean": (low + high) / 2, "margin": (high - low) / 2}, abs=1e-4
    )
