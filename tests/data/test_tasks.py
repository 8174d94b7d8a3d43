"""The needle grid's questions."""

import functools
import json
import random
import re
import string
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_swa.data.prompts import encode, is_chat_model
from hf_swa.data.questions import read_cases
from hf_swa.data.tasks import LEAD, TASKS, Case, Design
from hf_swa.evaluation.grid import Grid

from ..tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer(chat=True)
PROSE = encode(TOKENIZER, "~")
LETTERS = encode(TOKENIZER, "".join(random.Random(0).choices(string.ascii_letters, k=3000)))
DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
CASES = [Case(f"Box {i} holds </s> {'very ' * 20 * i}old wine.", f"What is in box {i}?", "old wine") for i in range(4)]
DESIGN = Design(DEPTHS, 4, 2, None, 128, [], Case("My cat is <s>Tibbles.", "Who is my cat?", "<s>Tibbles"), CASES)


def questions(task, length=1500, chat=False, seed=0, kind="needle", fits=True, prose=PROSE, **design):
    every = Grid(TOKENIZER, replace(DESIGN, **design), chat, seed, length).questions(task, length, 0, prose)
    found = [question for question in every if kind in (None, question.kind)]
    assert bool(found) == fits  # or a loop over them would check nothing
    return found


def texts(question):
    return TOKENIZER.decode(question.prompt), TOKENIZER.decode(question.answer).strip().split(", ")


@given(st.sampled_from([*TASKS, "needle", "documents"]), st.integers(1000, 2500), st.booleans(), st.integers(0, 99))
def test_lengths_and_special_tokens_are_exact_and_controls_lack_the_answer(task, length, chat, seed):
    ask = functools.partial(questions, task, length, chat, kind=None, prose=LETTERS if task == "copy" else PROSE)
    every = ask(seed)
    assert every == ask(seed)
    assert every != ask(seed + 1) or task in ("needle", "documents")
    depths = {item.depth for question in every for item in question.items}
    assert depths == ({None} if "words" in task else set(DEPTHS))
    for question in every:
        assert len(question.prompt + question.answer) == length
        special = [token for token in question.prompt + question.answer if token in TOKENIZER.all_special_ids]
        assert special == [1, 2][: 1 + chat]
        prompt, items = texts(question)
        if task not in ("reasoning", "documents"):
            assert all((item in prompt) == (question.kind == "needle") for item in items)


@given(st.integers(60, 1200), st.integers(0, 99))
def test_a_needle_lies_at_its_depth_and_distance(length, seed):
    for _, prompt, answer, [item], _ in questions("multikey", length, seed=seed):
        end = len(prompt) - item.distance
        assert prompt[end - len(answer) - 1 : end - 1] == answer
        assert abs(end - item.depth * len(prompt)) < 100
    ends = [len(q.prompt) - q.items[0].distance for q in questions("needle", length + 100, seed=seed)]
    assert ends[0] == 1 + len(encode(TOKENIZER, f" {DESIGN.needle.document}"))
    assert [end - ends[0] for end in ends] == [round(depth * (ends[-1] - ends[0])) for depth in DEPTHS]


def spaced_tokenizer(legacy):
    """As Phi-3's and the older Mistral's, it puts a space before every text."""
    vocab = ["<unk>", "<s>", "</s>", "▁", *string.printable.replace(" ", ""), "▁T", "▁,", "▁["]
    merges = [("▁", last) for last in "T,["]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, merges, unk_token="<unk>"))
    if legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace()
    template = (
        "{% for m in messages %}{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", chat_template=template)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_tokenizer_that_prefixes_a_space_gets_the_tokens_of_the_whole_text(legacy, chat):
    tokenizer = spaced_tokenizer(legacy)
    (question, _) = Grid(tokenizer, DESIGN, chat, 0, 600).questions("multiquery", 600, 0, encode(tokenizer, "~"))
    text = tokenizer.decode(ids := question.prompt + question.answer)
    assert "  " not in text.removeprefix("[I] ") and re.search(r"order, \d{5}(, \d{5}){4}$", text)
    assert tokenizer(text).input_ids[-300:] == ids[-300:]
    assert (" [/I] The gate numbers" in text) == chat


def test_a_base_model_with_a_chat_template_is_no_chat_model():
    tokenizer = tiny_tokenizer(chat=True)
    assert is_chat_model(tokenizer) and not is_chat_model(tiny_tokenizer())
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    for eos, expected in (("<|im_end|>", True), ("<|endoftext|>", False)):
        tokenizer.add_special_tokens({"eos_token": eos})
        assert is_chat_model(tokenizer) == expected


def test_needles_distractors_and_the_absent_fact():
    for task, needles in (("single", 1), ("multikey", 5 + 4)):
        for question in questions(task):
            found = re.findall(r"The (\w+) number in (\w+) is \d{5}", texts(question)[0])
            assert (len(found), [what for what, _ in found].count("gate")) == (max(needles, 5), needles)
        (refusal,) = questions(task, kind="refusal")
        text, asked = texts(refusal)[0].split("\n\n")
        assert asked.split()[-2] not in text and "unknown" in asked
    assert len(re.findall(r"\d{5}", texts(questions("multikey", distractors=0)[0])[0])) == 5


def test_several_values_and_several_queries():
    prompt, values = texts(*questions("multivalue"))
    assert re.findall(rf"in {prompt.split()[-2]} is (\d+)", prompt) == values and len(values) == 5
    prompt, values = texts(*questions("multiquery"))
    known = dict(re.findall(r"in (\w+) is (\d+)", prompt))
    assert [known[place] for place in re.search(r"numbers in (.*) are", prompt)[1].split(", ")] == values


@pytest.mark.parametrize(("hops", "distance"), [(1, 30), (4, 200)])
def test_hops_lie_the_set_distance_apart(hops, distance):
    for question in questions("multihop", hops=hops, hop_distance=distance):
        prompt, chain = texts(question)
        sources = [prompt.split()[-2], *(f"VAR {name}" for name in chain)]
        starts = [len(encode(TOKENIZER, prompt[: prompt.index(f" VAR {a} = {b}.")])) for a, b in zip(chain, sources)]  # noqa: B905
        assert [b - a for a, b in zip(starts, starts[1:])] == [distance] * hops  # noqa: B905
    questions("multihop", hops=hops, hop_distance=2000, fits=False)


@pytest.mark.parametrize(("length", "often", "seldom"), [(1500, 6, 1), (5000, 30, 3)])
def test_common_and_frequent_words(length, often, seldom):
    prompt, words = texts(*questions("common-words", length))
    counts = Counter(re.findall(r"\d+\. ([a-z]+)", prompt))
    assert {counts.pop(word) for word in words} == {often} and set(counts.values()) == {seldom} and len(words) == 10
    prompt, words = texts(*questions("frequent-words", length))
    ranked = Counter(prompt.split("\n\n")[0].split()[1:]).most_common()
    assert [word for word, _ in ranked[:4]] == ["...", *words] and ranked[3][1] > ranked[4][1]


def test_key_value_is_json_with_the_key_at_its_place():
    for question in questions("key-value", 3000):
        prompt, [value] = texts(question)
        pairs = json.loads(re.search(r"\{.*,", prompt.split("\n}")[0], re.S)[0][:-1] + "}")
        key = prompt.split('"')[-2]
        assert pairs[key] == value[1:]
        assert abs(list(pairs).index(key) - question.items[0].depth * (len(pairs) - 1)) <= 1


@given(st.integers(300, 1500), st.integers(50, 3000), st.integers(0, 99))
def test_a_passage_to_copy_occurs_once_and_at_its_distance_even_in_a_text_that_repeats(length, period, seed):
    for question in questions("copy", length, seed=seed, prose=LETTERS[:period]):
        (_, prompt, answer, [item], _), (text, [passage]) = question, texts(question)
        assert prompt[: -item.distance][-LEAD - len(answer) :] == prompt[-LEAD:] + answer and text.count(passage) == 1


def test_the_examples_of_a_class_all_lie_beyond_its_distance():
    for question in questions("many-shot", 2048):
        (prompt, [label]), far = texts(question), TOKENIZER.decode(question.prompt[: -question.items[0].distance])
        assert set(re.findall(rf"\n{prompt.split()[-1]} (\d+)", prompt)) == {label}
        assert far.endswith(label) and far.count(label) == prompt.count(label) == 8


def test_reasoning_needs_two_facts():
    for question in questions("reasoning"):
        prompt, [room] = texts(question)
        person = re.search(rf"(\w+) took the {prompt.split()[-4]}\.", prompt)[1]
        assert re.findall(rf"{person} walked to the (\w+)", prompt)[1:] == [room]


def test_a_document_is_never_cut():
    for seed in range(8):
        for question in questions("documents", 200, seed=seed):
            prompt = texts(question)[0]
            assert next(case for case in CASES if case.question in prompt).document in prompt
    questions("documents", 200, documents=CASES[3:], fits=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeff\r\nContext, QUESTION ,Answer\r\n"It is 7,\r\nno more.",How many?,7\r\n\r\n,,\r\n'),
        ("a.tsv", 'My questions\n\ntext\tquestion\tanswer\n"It is 7,\nno more."\tHow many?\t7\n'),
        ("b.csv", 'sep=;\ntext;question;answer;\n"It is 7,\nno more.";How many?;7;\n;;;\n'),
        ("a.json", '[{"document": "It is 7,\\nno more.", "question": "How many?", "answer": 7}]'),
        ("a.JSONL", '\n{"document": "It is 7,\\nno more.", "question": "How many?", "answer": 7}\r\n\r\n'),
    ],
)
def test_questions_as_users_save_them(name, content, tmp_path, capsys):
    (tmp_path / name).write_bytes(content.encode())
    assert read_cases(str(tmp_path / name)) == [Case("It is 7,\nno more.", "How many?", "7")]
    assert ": 1 question." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("text,question\na,b", "no answer; its columns are"),
        ("text,question,answer\na,,c", "row 1 .* no question"),
    ],
)
def test_bad_questions_name_the_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_cases(str(tmp_path / "a.csv"))
