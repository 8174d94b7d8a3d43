"""Reading the user's prompts, and the text that Python ships."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_swa.data.corpus import read_corpus
from hf_swa.data.files import Data
from hf_swa.data.seen import Seen
from hf_swa.data.shipped import ShippedText
from hf_swa.data.traffic import Limits, read_prompts

from ..tiny import tiny_tokenizer
from .test_data import stories

TOKENIZER = tiny_tokenizer(chat=True)
ASKED = "<s>user: Why?</s>assistant: "


def turns(*texts, system=None):
    said = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + said}


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Data(str(path))


def read(data, tokenizer=TOKENIZER, chat=True, seen=None, most=100, context=5000):
    prompts = read_prompts(data, tokenizer, chat, Limits(context, 8, most), seen or Seen(), 0)
    return [(tokenizer.decode(prompt.ids), tokenizer.decode(prompt.reply)) for prompt in prompts]


@pytest.mark.parametrize(
    ("row", "chat", "prompt", "reply"),
    [
        ({"text": "Why?"}, True, ASKED, ""),
        ({"prompt": "Why?"}, True, ASKED, ""),
        ({"instruction": "Why?", "output": "No."}, True, ASKED, "No.</s>"),
        (turns("Why?"), True, ASKED, ""),
        (turns("Why?", ""), True, ASKED, ""),
        (turns("Hi", "Yes", "Why?", "No."), False, "<s>user: Hi</s>assistant: Yes</s>" + ASKED[3:], "No.</s>"),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, True, ASKED, ""),
        ({"text": "Why?"}, False, "<s>Why?", ""),
        ({"prompt": "Why?", "completion": "No."}, False, "<s>Why?\n\n", "No."),
    ],
)
def test_each_layout_gives_a_prompt_and_its_last_reply(row, chat, prompt, reply, tmp_path):
    assert read(saved(tmp_path / "a.jsonl", [row]), chat=chat) == [(prompt, reply)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffMy prompts\r\n\r\nID;Prompt\r\n1;Why?\r\n;\r\n"),
        ("a.json", '["Why?"]'),
        ("a.txt", "\ufeffWhy?\r\n"),
    ],
)
def test_prompts_as_users_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read(Data(str(tmp_path / name))) == [(ASKED, "")]


def test_nothing_is_cut_and_too_many_are_drawn_from_the_whole_file(tmp_path, capsys):
    data = saved(tmp_path / "a.jsonl", [{"text": "x" * 90}, *({"text": f"{i:03}"} for i in range(200))])
    assert len(read(data, most=300, context=60)) == 200
    assert "1 row left out: longer than the context" in capsys.readouterr().err
    found = read(data, most=9, context=60)
    assert found == sorted(found) == read(data, most=9, context=60) and len(found) == 9 and "user: 1" in found[-1][0]
    with pytest.raises(ValueError, match="no prompt that can be scored\n.*longer than the context"):
        read(data, context=9)
    with pytest.raises(ValueError, match="no chat template"):
        read(saved(tmp_path / "b.jsonl", [turns("Why?")]), tiny_tokenizer())


def test_what_was_trained_on_is_left_out_in_any_form_but_a_shared_template_is_not(tmp_path):
    system, *texts = stories(3)
    rows = [turns(f"Q{i}?", f"A{i}.", f"And {i}?", "Yes.", system=system) for i in range(12)]
    corpus = read_corpus(data := saved(tmp_path / "a.jsonl", rows), TOKENIZER, 20, 0, True)
    held_out = sorted(TOKENIZER.decode(document.ids) for document in corpus.held_out)
    old_record = Seen.of(document.ids for document in corpus.train)
    for seen in (corpus.seen(), old_record):
        assert sorted(map("".join, read(data, seen=seen))) == held_out
    for count in (1, 3):
        cut = saved(tmp_path / "b.jsonl", [{"messages": row["messages"][: 1 + count]} for row in rows])
        assert len(read(cut, seen=corpus.seen())) == len(held_out) < 6
    (tmp_path / "book.txt").write_text(f"{'New words. ' * 200}{texts[0]}")
    seen = read_corpus(Data(str(tmp_path / "book.txt")), TOKENIZER, 20, 0, True).seen()
    [(kept, _)] = read(saved(tmp_path / "c.jsonl", [turns(f"Sum up: {text}") for text in texts]), seen=seen)
    assert texts[1] in kept


@settings(max_examples=10)
@given(st.integers(20, 3000))
def test_the_shipped_text_has_prose_and_code_in_turn(size):
    text = ShippedText(TOKENIZER)
    ids = text.pieces(size, 4)
    pieces = [TOKENIZER.decode(ids[at : at + size]).strip("\ufffd") for at in range(0, len(ids), size)]
    assert len(set(pieces)) == 4 and all(
        x in whole for x, whole in zip(pieces, [text.manual, text.code] * 2, strict=True)
    )
