"""Reading, splitting and packing data, and the synthetic samples."""

import gzip
import itertools
import json
import random
import re
from importlib.resources import files

import datasets
import numpy as np
import pandas as pd
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_swa.commands.recipes import read_recipe
from hf_swa.data import retrieval, tasks
from hf_swa.data.cells import decoded
from hf_swa.data.corpus import Corpus, Document, read_corpus
from hf_swa.data.files import Data
from hf_swa.data.layouts import Item
from hf_swa.data.packing import PackedSamples
from hf_swa.data.prompts import DATE, Frame, encode, render
from hf_swa.data.seen import SPAN, Seen
from hf_swa.data.split import split
from hf_swa.data.tally import Tally

from ..tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer(chat=True)
TEXTS = ["A first text, with a comma;\nand a café.", "NA", "007", 'The "last" one is <s> the longest.', "2020-01-01"]
TABLE = pd.DataFrame({"id": range(5), "text": TEXTS})
JSONL = TABLE.to_json(orient="records", lines=True)
FILES = {
    "a.CSV": TABLE.to_csv(index=False),
    "semicolons.csv": TABLE.to_csv(index=False, sep=";"),
    "title.csv": "Our texts;\n\n" + TABLE.to_csv(index=False, sep=";"),
    "a.tsv": TABLE.to_csv(index=False, sep="\t"),
    "a.csv.gz": TABLE.to_csv(index=False),
    "a[1].jsonl": JSONL,
    "a.ndjson": JSONL,
    "a.jsonl.gz": JSONL,
    "lines.json": JSONL,
    "list.json": TABLE.to_json(orient="records", indent=1),
    "list.jsonl": TABLE.to_json(orient="records"),
    "strings.json.gz": json.dumps(TEXTS),
    "wrapped.json": TABLE.to_json(orient="table"),
}
PAIRS = [(f"Name thing {i}.\n\nIt is red.", f"A rose, number {i}.") for i in range(4)]
CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds up."}}]


def read(path, evaluates=False, chat=False, tokenizer=TOKENIZER, tokens=0, **options):
    return read_corpus(Data(str(path), **options), tokenizer, 8, tokens, evaluates, chat)


def texts(corpus):
    return sorted(TOKENIZER.decode(document.ids) for part in corpus[:2] for document in part)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(itertools.cycle(roles), texts)]


def with_template(name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    tokenizer.add_tokens(["<|im_end|>", "<|eot_id|>", "<end_of_turn>"], special_tokens=True)
    return tokenizer


def stories(count, size=150, seed=0):
    rng = random.Random(seed)
    return [" ".join(str(rng.randrange(1000)) for _ in range(size)) for _ in range(count)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n").replace("text\r", " Text\r") + "\r\n\r\n",
        lambda text: "\ufeff" + text.replace('"text"', '"TEXT"'),
    ],
    ids=["clean", "windows", "bom and letter case"],
)
@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, change, tmp_path):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(change(FILES[name]).encode()))
    corpus = read(tmp_path / name)
    assert texts(corpus) == sorted(TEXTS)
    assert all(TOKENIZER.bos_token_id not in document.ids for document in corpus.train + corpus.held_out)


def test_parquet_a_named_column_and_a_folder(tmp_path):
    datasets.Dataset.from_dict({"body": TEXTS}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.md").write_bytes("\ufeffOne more\r\ntext.".encode())
    assert texts(read(tmp_path, column="body")) == sorted([*TEXTS, "One more\ntext."])


def test_a_folder_reads_its_data_and_names_what_it_leaves_out(tmp_path, capsys):
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    for name in ("README.md", "test.jsonl", "picture.png"):
        write(tmp_path / name, [{"text": "Something else altogether."}, {"text": "And something more than that."}])
    assert texts(read(tmp_path)) == sorted(TEXTS)
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("5 rows", "(train.jsonl.gz)", "README.md", "test.jsonl", "picture.png"))
    assert len(texts(read(tmp_path, split="test"))) == 2
    with pytest.raises(ValueError, match="no files of the split 'tset'"):
        read(tmp_path, split="tset")


def test_folders_from_save_to_disk(tmp_path):
    one, other = (datasets.Dataset.from_dict({"text": rows}) for rows in (TEXTS, ["Another text.", "And one more."]))
    one.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=one, extra=other).save_to_disk(tmp_path / "both")
    assert texts(read(tmp_path / "one")) == texts(read(tmp_path / "both")) == sorted(TEXTS)
    assert texts(read(tmp_path / "both", split="extra")) == ["And one more.", "Another text."]


@pytest.mark.parametrize(
    "layout",
    [
        lambda q, a: {"conversations": turns(q, a, keys=("from", "value"), roles=("human", "gpt"))},
        lambda q, a: dict(zip(("instruction", "input", "output"), (*q.split("\n\n"), a), strict=True)),
        lambda q, a: {"instruction": q, "input": "", "output": a},
        lambda q, a: {"prompt": q, "completion": f" {a}"},
        lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
        lambda q, a: {"messages": turns(*([{"type": "text", "text": x} for x in (t[:5], t[5:])] for t in (q, a)))},
        lambda q, a: {"messages": turns(q, a, roles=("User", "ASSISTANT")), "text": None},
        lambda q, a: {"messages": json.dumps(turns(q, a))},
        lambda q, a: {"messages": turns(q), "completion": a},
    ],
)
@pytest.mark.parametrize("save", ["to_json", "to_csv", "to_parquet"])
def test_each_layout_of_a_conversation_reads_like_messages(layout, save, tmp_path):
    clean = read(write(tmp_path / "clean.jsonl", [{"messages": turns(*pair)} for pair in PAIRS]), chat=True)
    path, options = tmp_path / f"a.{save[3:]}", {"orient": "records"} if save == "to_json" else {}
    getattr(pd.DataFrame([layout(*pair) for pair in PAIRS]), save)(path, **options)
    found = read(path, chat=True)
    assert found.digest() == clean.digest() and len(found.train) in (2, 3)
    assert all((a.replies == b.replies).all() for a, b in zip(found.train, clean.train, strict=True))


def test_only_a_single_object_without_a_column_wraps_the_rows(tmp_path, capsys):
    rows = [{"examples": [{"text": "An example."}], "text": text} for text in TEXTS]
    assert texts(read(write(tmp_path / "a.json", rows))) == sorted(TEXTS)
    assert "5 rows with other columns, which are not read (first: row 1 of a.json: examples)" in capsys.readouterr().err
    assert "".join(texts(read(write(tmp_path / "a.json", rows[:1])))).count("example") == 0
    assert texts(read(write(tmp_path / "a.json", [{"items": [], "data": rows, "test": rows}]))) == sorted(TEXTS)
    assert "1 list left out: beside the rows under 'data' ('test' in a.json)" in capsys.readouterr().err
    assert texts(read(write(tmp_path / "a.json", [rows[:2], *rows[2:]]))) == sorted(TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("count", [1, 4])
def test_a_bare_list_of_messages_on_each_line(name, count, tmp_path):
    chats = [turns(*pair) for pair in PAIRS[:count]]
    clean = read(write(tmp_path / "clean.jsonl", [{"messages": chat} for chat in chats]))
    assert read(write(tmp_path / name, chats)).digest() == clean.digest()


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_an_unquoted_cell_may_begin_with_a_quotation(name, separator, tmp_path):
    (tmp_path / name).write_text('id|text\n1|"Hi" she said\n2|"Two\nlines"\n3|The end.\n'.replace("|", separator))
    assert texts(read(tmp_path / name)) == ['"Hi" she said', "The end.", "Two\nlines"]


@pytest.mark.parametrize("column", [None, "messages"])
def test_messages_in_a_csv_from_datasets(column, tmp_path, capsys):
    calls = [{"function": CALL}, {"function": {"name": "sum", "arguments": {"of": ["x", "y"]}}}]
    rows = [{"messages": [*turns(*pair, "}\n {'a' ..."), {"role": "assistant", "tool_calls": calls}]} for pair in PAIRS]
    clean = read(write(tmp_path / "clean.jsonl", rows))
    datasets.Dataset.from_list([*rows, {"messages": turns(*"ab" * 600)}]).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", column=column).digest() == clean.digest()
    assert "1 row left out: a list of messages that is damaged or cut short (row 5" in capsys.readouterr().err


@given(st.lists(st.lists(st.text(), min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_texts_come_back_from_the_form_that_numpy_prints(lists):
    outer = np.empty(len(lists), dtype=object)
    for index, each in enumerate(lists):
        outer[index] = np.array(each, dtype=object)
    assert decoded(str(outer)) == lists


@pytest.mark.parametrize("column", ["text", "prompt", "completion"])
def test_damaged_messages_are_never_read_as_text(column, tmp_path):
    row = {"prompt": "A question", "completion": "A reply", column: json.dumps(turns("a", "b"))[:-3]}
    with pytest.raises(ValueError, match="damaged or cut short"):
        read(write(tmp_path / "a.jsonl", [row]))


@pytest.mark.parametrize(
    ("row", "clean"),
    [
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, {"messages": turns(*"abcd")}),
        ({"instruction": "a", "context": "b", "input": "c", "output": "d"}, {"messages": turns("a\n\nb\n\nc", "d")}),
        ({"messages": turns(*"ab"), "functions": [TOOLS[0]["function"]]}, {"messages": turns(*"ab"), "tools": TOOLS}),
        ({"messages": turns(*"ab"), "prompt": "a", "response": "b"}, {"messages": turns(*"ab")}),
    ],
)
def test_every_part_of_a_row_is_read(row, clean, tmp_path, capsys):
    assert texts(read(write(tmp_path / "a.jsonl", [row]))) == texts(read(write(tmp_path / "b.jsonl", [clean])))
    assert "column" not in capsys.readouterr().err


def test_a_part_of_a_row_reaches_the_template_or_is_counted(tmp_path, capsys):
    reply = {"role": "assistant", "content": "Yes.", "thinking": "Let me see.", "mood": "glad"}
    path = write(tmp_path / "a.jsonl", [{"messages": [*turns("Well?"), reply], "completion": "No."}])
    read(path)
    printed = capsys.readouterr().err
    assert "1 row used without the column 'completion'" in printed and "a.jsonl: mood, reasoning_content)" in printed
    tokenizer = tiny_tokenizer()
    for field in ("thinking", "reasoning", "reasoning_content"):
        tokenizer.chat_template = "{% for m in messages %}{{ m.mood }}{{ m." + field + " }}{{ m.content }}{% endfor %}"
        assert texts(read(path, tokenizer=tokenizer)) == ["Well?gladLet me see.Yes."]
        assert "not shown" not in capsys.readouterr().err


def test_a_folder_follows_links_and_leaves_out_its_notes(tmp_path, capsys):
    for folder in (data := tmp_path / "data", other := tmp_path / "other"):
        folder.mkdir()
    write(data / "license_plates.jsonl", [{"text": text} for text in TEXTS[:2]])
    write(other / "more.jsonl", [{"text": text} for text in TEXTS[2:]])
    for name, target in {"linked": other, "twice": other, "loop": data, "up": tmp_path, "gone.txt": "nothing"}.items():
        (data / name).symlink_to(target)
    for name in ("README_zh.md", "README.en.md", "LICENSE-CC-BY.txt", "CHANGELOG.md", "notice_1.txt"):
        (data / name).write_text(f"The file {name}")
    assert texts(read(data)) == sorted(TEXTS)
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("3 links left out", "(gone.txt)", "5 files left out: about the data"))
    for path in (data / "license_plates.jsonl", other / "more.jsonl"):
        path.unlink()
    assert "".join(texts(read(data))).count("notice_1") == 1 and "4 files left out: about" in capsys.readouterr().err


def test_without_a_chat_template_a_prompt_and_its_reply_are_one_text(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])
    assert texts(read(path, tokenizer=tiny_tokenizer())) == ["\n\n".join(pair) for pair in PAIRS]
    with pytest.raises(ValueError, match="no chat template"):
        read(write(path, [{"messages": turns(*pair)} for pair in PAIRS]), tokenizer=tiny_tokenizer())


@pytest.mark.parametrize("chat", [False, True])
def test_every_row_is_used_or_counted(chat, tmp_path, capsys):
    image = {"messages": turns([{"type": "image_url", "image_url": {}}], "A cat.")}
    rows = [{"text": "Half of a pair \ud83d"}, {"text": " "}, {"text": 5}, {"body": "x"}, image, {}, {"prompt": "x"}]
    rows += [{"messages": turns(f"Question {i}", "Answer"), "id": float("nan") if i else "a"} for i in range(93)]
    assert len(texts(read(write(tmp_path / "a.jsonl", rows), chat=chat))) == 94
    printed = capsys.readouterr().err
    assert "Read 100 rows" in printed and "2 rows left out: empty (first: row 2 of a.jsonl)" in printed
    assert printed.count("1 row left out") == 4 and "no column 'text' or 'messages' (row 4 of" in printed


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "smollm2", "gemma"])
def test_tools_and_their_calls_are_trained_on(template, tmp_path):
    def row(call, result="tool"):
        return [{"role": "user", "content": "Sum?"}, call, {"role": result, "content": "42"}, *turns("", "Done.")[1:]]

    clean = row({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]})
    openai = row({"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]})
    sharegpt = row({"from": "function_call", "value": json.dumps(CALL)}, "observation")
    write(tmp_path / "a.jsonl", [{"messages": clean, "tools": TOOLS}])
    write(tmp_path / "b.jsonl", [{"conversations": sharegpt, "tools": json.dumps(TOOLS)}])
    pd.DataFrame([{"messages": openai, "tools": TOOLS}]).to_parquet(tmp_path / "c.parquet")
    tokenizer = with_template(template)
    found = [read(path, chat=True, tokenizer=tokenizer) for path in sorted(tmp_path.iterdir())]
    assert len({corpus.digest() for corpus in found}) == 1
    [(ids, replies)] = found[0].train
    said, given = tokenizer.decode(ids[replies]), tokenizer.decode(ids[~replies])
    assert all(text in said for text in ('"add"', '{"a": 1}', "Done.")) and "42" not in said and "Sum" not in said
    assert "Adds up." in given and "42" in given
    assert sum(token in tokenizer.added_tokens_decoder for token in ids[replies].tolist()) == 2
    if "qwen" in template:
        assert tokenizer.decode(ids) == tokenizer.apply_chat_template(clean, tools=TOOLS, tokenize=False)


def test_a_mistral_common_tokenizer(tmp_path):
    pytest.importorskip("mistral_common")
    tokenizer = transformers.MistralCommonBackend(str(files("mistral_common").joinpath("data/tekken_240911.json")))
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "abcdefghi", "function": CALL}]}
    result = {"role": "tool", "content": "42", "tool_call_id": "abcdefghi"}
    row = {"messages": [*turns("Hi", "Hello.", "Sum?"), call, result, *turns("", "Done.")[1:]], "tools": TOOLS}
    [(ids, replies)] = read(write(tmp_path / "a.jsonl", [row]), chat=True, tokenizer=tokenizer).train
    assert re.fullmatch(r"Hello.</s>\[TOOL_CALLS].*add.*</s>Done.</s>", tokenizer.decode(ids[replies].tolist()))
    assert [tokenizer.decode(part) for part in Frame.chat(tokenizer)[:2]] == ["<s>[INST]", "[/INST]"]
    assert tokenizer.bos_token_id not in encode(tokenizer, "<s>")


def test_the_tokens_do_not_depend_on_the_date(tmp_path):
    tokenizer = with_template("llama3_2")
    [(ids, _)] = read(write(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}]), tokenizer=tokenizer).train
    assert "Today Date: 01 Jan 2025" in tokenizer.decode(ids)
    tokenizer.chat_template = "\n{% set form = messages[0].content %}{{ strftime_now(form) + '.' }}"
    for form in ("%A, %B %-d, %Y", "%F %H:%M:%S", "100%% %%d"):
        assert render(tokenizer, turns(form)) == f"\n{DATE.strftime(form)}."


def test_a_hub_dataset_is_streamed_and_only_as_far_as_needed(monkeypatch, capsys):
    calls = []

    def endless(*args, **kwargs):
        calls.append((args, kwargs))
        return ({"text": f"{i} " + "x" * 500} for i in itertools.count())

    monkeypatch.setattr(datasets, "load_dataset", endless)
    for name, value in (("corpus.MIN_TOKENS", 4000), ("corpus.HELD_OUT", 1000), ("split.HEAD", 10_000)):
        monkeypatch.setattr(f"hf_swa.data.{name}", value)
    short, long = (read("org/name", config="small", split="dev", tokens=tokens) for tokens in (0, 50_000))
    assert [[sum(len(ids) for ids, _ in part) for part in each[:2]] for each in (short, long)] == [
        [4000, 1000],
        [50_000, 1000],
    ]
    assert texts([short.held_out]) == texts([long.held_out])
    assert calls[0] == (("org/name",), {"streaming": True, "name": "small", "split": "dev"})
    assert "The rest is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "empty"),
        ("a.jsonl", b"", "empty"),
        ("a.json", b"[]", "empty"),
        ("a.csv", b"text\n\n", "empty"),
        ("a.txt", "café au lait".encode("utf-16"), "UTF-8"),
        ("a.jsonl", b'{"body": "some words"}', r"no column 'text' or 'messages'.*only \['body'\]"),
        ("a.jsonl", b'{"text": 5}', "neither text nor"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "cut sho', "line 2 of a.jsonl"),
        ("a.json", b'[{"text": "the list is never closed"},', "cannot read"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cannot read"),
        ("a.csv", b"id,text\n1,an unquoted, comma\n", "more fields"),
        ("a.csv", b"id,text\n1,two, unquoted, commas\n", "fields"),
        ("a.csv", b'id,text\n1,"a stray quote\n2,and "another" one\n', "cannot read line 2 of a.csv"),
        ("a.tsv", b'Title\nid\ttext\n1\tfine\n2\t"never closed\n', "cannot read line 4 of a.tsv"),
        ("a.json", b'{"examples": ["a"], "data": ["b"]}', "both 'examples' and 'data'"),
        ("a.csv", b"id,body\n1,words\n", "no header with a column"),
        ("a.csv", b"text,Text\na,b\n", "two columns"),
        ("a.csv", b"messages\nnot a list\n", "neither text nor"),
        ("a.csv", b"text\n" + b"short\n" * 500, "shorter than the window"),
        ("a.txt", b"long enough for a window", "holding a quarter out"),
        ("a.xlsx", b"x", "cannot read .xlsx"),
        ("a.txt", None, "no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_data_names_the_cause(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, evaluates=True)


@pytest.mark.parametrize("copies", [1, 5])
def test_a_single_document_is_cut_alike_for_training_and_evaluation(copies, text_file, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": (whole := text_file.read_text())}] * copies)
    [train], [held_out], _ = corpus = read(path, evaluates=True)
    assert corpus.digest() == read(path, tokens=10**7).digest() == read(text_file).digest()
    assert TOKENIZER.decode(held_out.ids) + TOKENIZER.decode(train.ids) == whole
    assert len(held_out.ids) == pytest.approx(len(train.ids) / 3, rel=0.1)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=2, max_size=30), st.randoms())
def test_documents_and_their_copies_lie_on_one_side_in_any_order(rows, rng):
    items = [Item("", f"Story  {i}" * (5 + i) if spaced else f"story {i}" * (5 + i)) for i, spaced in rows]
    items += [Item("", "x" * 99), Item("", "y" * 99)]
    sides = []
    for order in (items, rng.sample(items, len(items))):
        held_out, train = (
            [item.text.lower().replace(" ", "") for item in part] for part in split(iter(order), Tally())
        )
        assert held_out and train and not set(held_out) & set(train) and len(set(held_out)) == len(held_out)
        assert set(held_out + train) == {item.text.lower().replace(" ", "") for item in items}
        sides.append(set(held_out))
    assert sides[0] == sides[1]


def test_a_row_with_a_text_and_a_conversation_is_held_out_whichever_is_read(tmp_path):
    path = write(
        tmp_path / "a.jsonl", [{"text": f"A long story {i}", "messages": turns("Go", f"Tale {i}")} for i in range(20)]
    )
    as_text, as_chat = (
        {t.split()[-1].removesuffix("</s>") for t in texts([read(path, chat=c).held_out])} for c in (0, 1)
    )
    assert as_text == as_chat


@pytest.mark.parametrize("other", ["same", "extended", "only trained", "one text"])
def test_what_a_checkpoint_has_seen_is_left_out_of_any_file(other, tmp_path):
    old, new = stories(12), stories(30, seed=1)
    trained = read(write(tmp_path / "a.jsonl", [{"text": text} for text in old]))
    seen, known = Seen.from_dict(json.loads(json.dumps(trained.seen().to_dict()))), texts([trained.train])
    mixed = [text for pair in zip(old, new, strict=False) for text in pair]
    rows = {"same": old, "extended": new + old[::-1], "only trained": known, "one text": [" ".join(mixed)]}[other]
    corpus = read(write(tmp_path / "b.jsonl", [{"text": text} for text in rows]))
    left = "|".join(texts([corpus.without(seen).held_out]))
    assert not any(text[at : at + 20] in left for text in known for at in range(len(text) - 20))
    assert all(text in left for text in texts([corpus.held_out]) if text in old + new and text not in known)
    assert bool(left) == (other != "only trained")


@given(st.integers(2 * SPAN - 1, 500), st.integers(0, 400), st.integers(0, 99))
def test_any_long_passage_is_found_whole(size, start, seed):
    trained, fresh = np.random.default_rng(seed).integers(0, 50, (2, 1000))
    seen = Seen() | Corpus([Document(trained), Document(trained[:9])], []).seen()
    flags = seen.covers(np.concatenate([fresh[:300], trained[start : start + size], fresh[300:]]))
    assert flags[300 : 300 + size].all() and flags.sum() < size + 3 * SPAN
    assert seen.covers(trained[:9]).all() and not seen.covers(trained[:8]).any()


def test_a_record_of_format_1_is_still_understood():
    seen = Seen.from_dict({"format_version": 1, "hashes": "oAQrmJW7WwMgeZA/sdTQGg=="})
    assert seen.covers(np.arange(70)).all() and not seen.covers(np.arange(70) + 1000).any()
    with pytest.raises(ValueError, match="damaged"):
        Seen.from_dict({"format_version": 1, "hashes": "AAAA"})


def test_chat_loss_falls_on_the_replies_and_their_end(tmp_path, text_file):
    row = {"system": "Be brief.", "messages": turns("Say a", "a ", "More", "b c")}
    sample = PackedSamples(TOKENIZER, read(write(tmp_path / "a.jsonl", [row]), chat=True).train, 128, True, 0)[0]
    assert TOKENIZER.decode(sample.input_ids).startswith("<s>system: Be brief.</s>user: Say a</s>")
    assert TOKENIZER.decode(np.roll(sample.input_ids, -1)[sample.scored]) == " a</s> b c</s>"
    with pytest.raises(ValueError, match="column of messages"):
        read(text_file, chat=True)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=12), st.integers(4, 40))
def test_packing_restarts_positions_and_scores_each_token_once(sizes, length):
    documents = [Document(ids) for ids in np.split(np.arange(sum(sizes)) + 10, np.cumsum(sizes)[:-1])]
    packed, predicted = PackedSamples(TOKENIZER, documents, length, False, 0), []
    for row in range(len(packed.rows)):
        ids, positions, scored, _ = map(np.array, packed[row])
        assert len(ids) == length
        assert (ids[positions == 0] <= TOKENIZER.bos_token_id).all()
        assert (np.roll(positions, -1)[scored] > 0).all()
        predicted += np.roll(ids, -1)[scored].tolist()
    assert sorted(token for token in predicted if token >= 10) == list(range(10, 10 + sum(sizes)))


@given(st.integers(0, 1000), st.sampled_from([(24, 4), (384, 48), (1024, 128)]))
def test_retrieval_samples_ask_for_what_lies_beyond_the_window(index, sizes):
    length, window = sizes
    samples = retrieval.RetrievalSamples(TOKENIZER, np.array(encode(TOKENIZER, "~" * 99)), length, window, 4096, 0)
    ids, positions, scored, retrieved = sample = samples[index]
    assert sample == samples[index]
    assert {len(part) for part in sample} == {length}
    assert positions[0] == 0 and (np.diff(positions) > 0).all() and positions[-1] < 4096
    if length > 100 and index % 4 != 3:  # which is prose alone
        first = retrieved.index(True)
        answer = TOKENIZER.decode(ids[first + 1 : retrieved.index(False, first) + 1])
        assert answer in TOKENIZER.decode(ids[: first - window // 2])


def test_the_grid_shares_no_wording_or_kind_of_value_with_training():
    samples = retrieval.RetrievalSamples(TOKENIZER, np.array(encode(TOKENIZER, "~")), 1024, 128, 1024, 0)
    words = {word.strip(".~") for i in range(100) for word in TOKENIZER.decode(samples[i].input_ids).split()}
    assert not words & {"gate", "number", *tasks.PLACES}
    assert not any(word.isdecimal() and len(word) == 5 for word in words)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    "text",
    [
        BOMB,
        BOMB.replace("[*", "{<<: [*").replace("]\n", "]}\n").replace("[x, x]}", "{x: 1}"),
        "tasks: &a [*a]",
        "[" * 9000,
    ],
    ids=["aliases", "merges", "a loop", "depth"],
)
def test_a_recipe_that_would_grow_without_bound_is_refused(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match="aliases written out|nested over"):
        read_recipe(tmp_path / "a.yaml")
    (tmp_path / "a.yaml").write_text("window: &w 8\nlengths: [*w, 64]")
    assert read_recipe(tmp_path / "a.yaml") == {"window": 8, "lengths": [8, 64]}


def test_a_recipe_keeps_dates_as_text_and_names_a_value_that_it_cannot_read(tmp_path):
    (path := tmp_path / "a.yaml").write_text("window: 2025-13-45\nanswer: 2025-01-01")
    assert read_recipe(path) == {"window": "2025-13-45", "answer": "2025-01-01"}
    for value in ("0x_", "!!bool 2", "!!int ''"):
        path.write_text(f"window: {value}")
        with pytest.raises(ValueError, match="not valid YAML"):
            read_recipe(path)
