"""Reading, splitting and packing data, and the synthetic samples."""

import json

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_swa.data import retrieval, tasks
from hf_swa.data.corpus import Document, read_corpus
from hf_swa.data.files import Data
from hf_swa.data.packing import PackedSamples
from hf_swa.data.prompts import encode

from .models import tiny_tokenizer

TOKENIZER = tiny_tokenizer(chat=True)
TEXTS = ["A first text, with a comma,\nand a café.", "NA", "007", 'The "last" one is <s> the longest of them all.']
CSV = f'id,text\n1,"{TEXTS[0]}"\n2,NA\n3,007\n4,"The ""last"" one is <s> the longest of them all."\n'
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)


def read(path, hold_out=False, chat=False, **options):
    return read_corpus(Data(str(path), **options), TOKENIZER, 8, 0, hold_out, chat)


def texts(documents):
    return [TOKENIZER.decode(document.ids) for document in documents]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text + "\n\n",
        lambda text: text.replace(",text\n", ", Text\n").replace('{"text"', '{"TEXT"'),
    ],
    ids=["clean", "bom", "crlf", "blank rows", "letter case"],
)
@pytest.mark.parametrize(("name", "content"), [("a.CSV", CSV), ("a[1].jsonl", JSONL), ("a.txt", TEXTS[0])])
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content, change, tmp_path):
    (tmp_path / name).write_bytes(change(content).encode())
    documents = read(tmp_path / name).train
    assert texts(documents) == (TEXTS[:1] if name == "a.txt" else TEXTS)
    assert all(TOKENIZER.bos_token_id not in document.ids for document in documents)


def test_parquet_a_named_column_and_a_folder(tmp_path):
    datasets.Dataset.from_dict({"body": TEXTS}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.md").write_text("One more text.")
    assert texts(read(tmp_path, column="body").train) == [*TEXTS, "One more text."]


def test_a_hub_dataset_is_streamed_and_only_as_far_as_needed(monkeypatch):
    calls = []

    def endless(*args, **kwargs):
        calls.append((args, kwargs))
        return iter(lambda: {"text": "x" * 50_000}, None)

    monkeypatch.setattr(datasets, "load_dataset", endless)
    assert sum(len(ids) for ids, _ in read("org/name", config="small", split="dev").train) == 2**20
    assert calls == [(("org/name",), {"streaming": True, "name": "small", "split": "dev"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "empty"),
        ("a.jsonl", b"", "empty"),
        ("a.csv", b"text\n\n", "empty"),
        ("a.txt", "café au lait".encode("utf-16"), "UTF-8"),
        ("a.jsonl", b'{"body": "some words"}', r"no column 'text' or 'messages', only \['body'\]"),
        ("a.jsonl", b'{"text": 5}', "neither text nor"),
        ("a.jsonl", b'{"text": "cut sho', "cannot read"),
        ("a.csv", b"text\nan unquoted, comma\n", "more fields"),
        ("a.csv", b"text\n" + b"short\n" * 500, "shorter than the window"),
        ("a.txt", b"long enough for a window", "holding a quarter out"),
        ("a.xlsx", b"x", "cannot read .xlsx"),
        ("a.txt", None, "no file"),
    ],
)
def test_unusable_data_names_the_cause(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, hold_out=True)


def test_the_held_out_quarter_is_not_trained_on(text_file):
    corpus, whole = read(text_file, hold_out=True), read(text_file).train[0].ids
    assert len(corpus.held_out[0].ids) == len(whole) // 4
    assert np.array_equal(np.concatenate([corpus.held_out[0].ids, corpus.train[0].ids]), whole)


def test_chat_loss_falls_on_the_replies_and_their_end(tmp_path, text_file):
    turns = [("system", "Be brief."), ("user", "Say a"), ("Assistant", "a "), ("user", "More"), ("assistant", "b c")]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    sample = PackedSamples(TOKENIZER, read(tmp_path / "a.jsonl", chat=True).train, 128, True, 0)[0]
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
    if length > 100:
        first = retrieved.index(True)
        answer = TOKENIZER.decode(ids[first + 1 : retrieved.index(False, first) + 1])
        assert answer in TOKENIZER.decode(ids[: first - window // 2])


def test_the_grid_shares_no_wording_or_kind_of_value_with_training():
    samples = retrieval.RetrievalSamples(TOKENIZER, np.array(encode(TOKENIZER, "~")), 1024, 128, 1024, 0)
    words = {word.strip(".~") for i in range(100) for word in TOKENIZER.decode(samples[i].input_ids).split()}
    assert not words & {"gate", "number", *tasks.PLACES}
    assert not any(word.isdecimal() and len(word) == 5 for word in words)
