"""`eval`, `report` and `inspect`, end to end."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.tasks.manager import TaskIndex
from transformers import AutoConfig, AutoModelForCausalLM

import hf_swa
from eval import pages, quality
from hf_swa.commands import cli
from hf_swa.data.corpus import prose, read_corpus
from hf_swa.data.files import Data
from hf_swa.data.tasks import TASKS
from hf_swa.evaluation.harness import Harness
from hf_swa.spec.pattern import Rule

from ..data.test_data import stories
from ..tiny import tiny, tiny_tokenizer
from .test_commands import run, without_pictures  # noqa: F401

ONE = {"samples": 2, "lengths": [96], "needle_tasks": "multikey"}


def test_every_task_and_a_length_past_the_context(saved_model, text_file, tmp_path, capsys):
    model = saved_model(max_position_embeddings=1100)
    assert run("eval", model, out=tmp_path, window=16, data=text_file, samples=1, lengths=[1100, 1200]) == 0
    results, printed = json.loads((tmp_path / "results.json").read_text()), capsys.readouterr().out
    for side, lengths in (("before", {1024, 1100}), ("after", {1024, 1100, 1200})):
        assert {(r["task"], r["length"]) for r in results[side]["needle"]} == {(t, n) for t in TASKS for n in lengths}
        assert results[side]["control"] and results[side]["refusal"]
    assert list(results["by_position"]) == ["full attention", "window", "window + sinks"]
    assert all(text in printed for text in ("past context", "cannot take 1,200", "cannot do multikey", "First token"))
    assert (tmp_path / "report.html").read_text().count("data:image/png") == len(TASKS) + 3


def test_tasks_that_do_not_fit_say_so(saved_model, text_file, tmp_path, capsys):
    assert run("eval", saved_model(), out=tmp_path, window=16, data=text_file, samples=1, lengths=[96, 200]) == 0
    assert re.search(r"key-value +200 +does not fit", printed := capsys.readouterr().out)
    assert re.search(r"No length was long enough to hold .*key-value", printed)


def test_several_variants_and_the_users_text(saved_model, text_file, tmp_path):
    model, evil = saved_model(), "<script>$\\x{{ 1 }}$"
    assert run("patch", saved_model(num_hidden_layers=5), out=tmp_path / evil, window=8, full_layers=4) == 0
    (tmp_path / "q.csv").write_text("document,question,answer\nSecret prose: it is red.,What colour?,red\n")
    variants = [tmp_path / evil, 24, hf_swa.Pattern(16, 0, {0: [0]})]
    own = {"needle": evil, "question": "What?", "answer": 7, "questions": tmp_path / "q.csv"}
    results = hf_swa.evaluate(model, out=tmp_path / "a", window=16, variants=variants, data=text_file, **own, **ONE)
    assert [side["pattern"]["window"] for side in (results["after"], *results["variants"])] == [16, 8, 24, 16]
    assert list(results["summary"]["tasks"]) == ["needle", "documents", "multikey"]
    alone = hf_swa.evaluate(tmp_path / evil, out=tmp_path / "b", data=text_file, **own, **ONE)
    assert alone["after"]["needle"] == results["variants"][0]["needle"] != results["after"]["needle"]
    page = (tmp_path / "a/report.html").read_text()
    assert "&lt;script&gt;$\\x{{ 1 }}$" in page and "<script>" not in page and "http" not in page.split("base64")[0]
    assert "4 of 20 KV heads" in page and "Secret prose" not in page + (tmp_path / "a/results.json").read_text()
    hf_swa.report(tmp_path / "a/results.json", out=tmp_path / "again")
    assert (tmp_path / "again/report.html").read_text() == page


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_any_causal_model_by_itself(family, text_file, tmp_path, capsys):
    tokenizer = tiny_tokenizer()
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    results = hf_swa.evaluate(tmp_path / "model", out=tmp_path / "out", data=text_file, **ONE)
    assert (len(results["before"]["needle"]), results["after"]) == (10, None)
    assert run("eval", tmp_path / "model", out=tmp_path / "windowed", window=16) == 2
    assert family in capsys.readouterr().err


def test_fail_under_writes_the_report_and_sets_the_exit_code(saved_model, text_file, tmp_path, capsys):
    assert run("eval", saved_model(), out=tmp_path / "a", window=16, data=text_file, fail_under=0.5, **ONE) == 1
    assert "no task could measure" in capsys.readouterr().err
    results = json.loads((tmp_path / "a/results.json").read_text())
    for side, accuracy in (("before", 1), ("after", 0.6)):
        results[side]["needle"] = [record | {"correct": accuracy} for record in results[side]["needle"]]
    (tmp_path / "b.json").write_text(json.dumps(results))
    assert [run("report", tmp_path / "b.json", out=tmp_path / "b", fail_under=x) for x in (0.5, 0.7)] == [0, 1]
    assert "keeps 60.0% on multikey" in capsys.readouterr().err


@pytest.mark.usefixtures("without_pictures")
def test_eval_never_scores_what_train_has_seen(saved_model, tmp_path, capsys):
    rows = [json.dumps({"text": text}) + "\n" for text in stories(12)]
    (tmp_path / "a.jsonl").write_text("".join(rows))
    assert run("train", saved_model(), out=tmp_path / "a", window=16, steps=1, data=tmp_path / "a.jsonl") == 0
    corpus = read_corpus(Data(str(tmp_path / "a.jsonl")), tokenizer := tiny_tokenizer(), 20, 0, True)
    results = hf_swa.evaluate(tmp_path / "a", out=tmp_path / "b", data=tmp_path / "a.jsonl", **ONE)
    assert results["settings"]["tokens_of_text"] == len(prose(corpus.held_out, tokenizer))
    (tmp_path / "b.txt").write_text("\n\n".join(tokenizer.decode(ids) for ids, _ in corpus.train[::-1]))
    assert run("eval", tmp_path / "a", out=tmp_path / "c", data=tmp_path / "b.txt", **ONE) == 2
    assert "not used in training" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_results_open_whole(version, tmp_path):
    path = Path(__file__).parents[1] / f"format_{version}/results.json"
    old, new = json.loads(path.read_text()), hf_swa.report(path, out=tmp_path)

    def holds(new, old):
        if isinstance(old, dict):  # an interval of accuracy is never narrower than it was
            return all(
                key == "format_version" or (key == "margin" and new[key] >= value) or holds(new[key], value)
                for key, value in old.items()
            )
        return all(holds(*pair) for pair in zip(new, old, strict=True)) if isinstance(old, list) else new == old

    assert holds(new, old)
    assert [record["sample"] for record in new["after"]["needle"]][:20] == ([0] * 5 + [1] * 5) * 2
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    (tmp_path / "newer.json").write_text(json.dumps(new | {"format_version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        hf_swa.report(tmp_path / "newer.json", out=tmp_path / "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"needle_tasks": "multi-key"}, "did you mean 'multikey'"),
        ({"needle": "x"}, "together"),
        ({"needle": "x" * 600, "question": "q", "answer": "a"}, "cannot fit"),
        ({"hop_distance": 8}, "one statement"),
        ({"depths": 3}, "at least 5"),
        ({"hops": 999}, "at most 64"),
        ({"lengths": [96, 10**9]}, "at most 4,194,304"),
        ({"threshold": "85.6"}, "or ruler"),
        ({"stream_length": 500}, "held-out tokens"),
        ({"task_metadata": "[1"}, "JSON object"),
        ({"prompts": "missing.jsonl"}, "no file missing.jsonl"),
        ({"max_new_tokens": 5}, "give --prompts"),
        ({"variants": "missing.json"}, "no pattern file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, saved_model, tmp_path, capsys):
    assert run("eval", saved_model(), out=tmp_path / "out", window=16, **options) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def write_task(folder, name, question, **keys):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps({"q": question, "a": a}) + "\n" for a in "xyz"))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / f"{name}.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{q}}",
        "doc_to_target": " {{a}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | keys))


def test_lm_eval_tasks_run_before_and_after(saved_model, text_file, tmp_path, capsys):
    write_task(tmp_path, "long", "is the sun over a wide river today " * 3)
    write_task(tmp_path, "short", "a")
    generating = {"generation_kwargs": {"max_gen_toks": 20, "until": ["."]}, "metric_list": [{"metric": "exact_match"}]}
    write_task(tmp_path, "cut", "x" * 90, output_type="generate_until", **generating)
    options = {"window": 16, "data": text_file, "include_path": tmp_path, "max_length": 100, **ONE}
    assert run("eval", saved_model(), out=tmp_path / "a", tasks=["long", "short", "cut"], **options) == 0
    results = json.loads((tmp_path / "a/results.json").read_text())
    before, after = results["before"]["tasks"], results["after"]["tasks"]
    assert [(task["longer_than_window"], task["longer_than_max_length"]) for task in after.values()] == [
        (3, 0),
        (0, 0),
        (3, 3),
    ]
    assert [task["own"] for task in after.values()] == [True] * 3
    long, short = ([side[name]["metrics"]["perplexity"] for side in (before, after)] for name in ("long", "short"))
    assert short[0]["value"] == pytest.approx(short[1]["value"], rel=1e-4) and short[0]["stderr"] > 0
    assert long[0]["value"] != pytest.approx(long[1]["value"], rel=1e-3)
    printed = capsys.readouterr().out
    assert long[0]["higher_is_better"] is False
    assert "Every sample of short fits in the window" in printed and "3 samples of cut were cut" in printed
    for wrong, message in (({"max_length": 18}, "generates up to 20"), ({"num_fewshot": 5}, "cannot build a prompt")):
        with pytest.raises(ValueError, match=message):
            hf_swa.evaluate(saved_model(), out=tmp_path / "b", tasks="cut", **options | wrong)
    wide = hf_swa.evaluate(saved_model(), out=tmp_path / "c", tasks="long", variants=[98], **options)
    assert wide["variants"][0]["tasks"]["long"]["longer_than_window"] == 0
    assert "Every sample of long fits in the window of window 98" in (tmp_path / "c/report.html").read_text()
    chat = {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief.", "limit": 2}
    task = hf_swa.evaluate(saved_model(), out=tmp_path / "b", tasks="short", **chat, **options)["after"]["tasks"][
        "short"
    ]
    assert (task["samples"], task["longer_than_window"]) == (2, 2)


def test_lm_eval_turns_thinking_off_and_notices_changed_data(tmp_path, capsys):
    write_task(tmp_path, "short", "a")
    tokenizer = tiny_tokenizer(chat=True)
    tokenizer.chat_template += "{% if enable_thinking is not false %}{{ '<think>' * 9 }}{% endif %}"
    harness = Harness(["short"], tokenizer, str(tmp_path), {})
    found = harness.run("short", tiny(vocab_size=len(tokenizer)), 200, 1, 50, apply_chat_template=True)
    assert (found["short"]["samples"], found["short"]["longer_than_window"]) == (3, 0)
    assert "\r" not in capsys.readouterr().err
    digests = {harness.digest(), Harness(["short"], tokenizer, str(tmp_path), {}).digest()}
    write_task(tmp_path, "short", "another")
    assert len(digests) == 1 and Harness(["short"], tokenizer, str(tmp_path), {}).digest() not in digests


@pytest.mark.usefixtures("without_pictures")
def test_rulers_own_tasks(saved_model, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("nltk.download", lambda *_, **__: True)  # only its tasks on essays need that data
    build = functools.cache(TaskIndex.build)  # indexing lm-eval's own tasks takes seconds, so once serves both runs
    monkeypatch.setattr(TaskIndex, "build", lambda _, paths: build(tuple(paths)))
    with pytest.raises(hf_swa.InputError, match="unknown lm-eval tasks: no_such_task"):
        hf_swa.convert(saved_model(), out=tmp_path, window=16, tasks="no_such_task")
    assert not any(tmp_path.iterdir())
    options = {"tasks": "niah_single_1", "limit": 2, "task_metadata": {"max_seq_lengths": [800]}, **ONE}
    model = saved_model(max_position_embeddings=1100)
    results = hf_swa.evaluate(model, out=tmp_path, window=16, data=text_file, **options)
    task = results["after"]["tasks"]["niah_single_1"]
    assert (list(task["metrics"]), task["longer_than_window"]) == (["800"], 2)


def test_inspect(tmp_path, capsys):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1e6}
    config = {"max_position_embeddings": 131072, "rope_parameters": rope, "num_key_value_heads": 8, "dtype": "bfloat16"}
    AutoConfig.for_model("llama", **config).save_pretrained(tmp_path)
    assert cli.main(["inspect", str(tmp_path), "--window=4096", "--sinks=0", "--length=54000", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["windowed_head_pairs"], facts["full_head_pairs"]) == (212_797_440, 1_458_027_000)
    assert [facts[side]["receptive_field"] for side in ("before", "after")] == [None, 131_041]
    assert [facts[side]["kv_bytes"] for side in ("before", "after")] == [54000 * 2**17, 4096 * 2**17]
    assert (facts["advertised_context"], facts["trained_context"], facts["rope_scaling"]) == (131072, 32768, rope)
    assert run("inspect", tmp_path, window=3, sinks=1, length=6, full=0.25) == 0
    printed = capsys.readouterr().out
    assert "64 of 256 KV heads" in printed and printed.endswith("  # # # #\n  # . # # #\n  # . . # # #\n")
    assert "after" not in hf_swa.inspect(shutil.copy(tmp_path / "config.json", tmp_path / "other.json"))


@given(st.integers(1, 9), st.integers(0, 5), st.integers(1, 30))
def test_pairs_are_counted_as_the_rule_says(window, sinks, length):
    seen = sum(i - j < window or j < sinks for i in range(length) for j in range(i + 1))
    assert Rule(window, sinks).pairs(length) == seen


@pytest.mark.usefixtures("without_pictures")
def test_the_quality_page_is_drawn_from_an_evaluation(saved_model, text_file, tmp_path, monkeypatch):
    for name in ("DOCS", "RESULTS"):
        monkeypatch.setattr(pages, name, tmp_path)
    (tmp_path / "quality.md").write_text("<!-- main -->\n<!-- end -->")
    hf_swa.train(saved_model(), out=tmp_path / "model", window=16, data=text_file, full_layers=[1], steps=1)
    variants = [str(tmp_path / name) for name in ("model", "model/pattern.json")]
    sizes = ["--length=96", "--samples=1", "--needle-tasks=multikey", f"--out={tmp_path / 'eval'}"]
    quality.main(["main", str(saved_model()), *variants, f"--prose={text_file}", *sizes])
    rows = {line.split(" | ")[0][2:]: line for line in (tmp_path / "quality.md").read_text().splitlines()}
    made = json.loads(stored := (tmp_path / "quality-main.json").read_text())["prose"]
    for name, side in (("W=16, 4 full heads", made["after"]), ("W=16, 4 full heads, untrained", made["variants"][0])):
        change = side["perplexity"]["value"] / made["before"]["perplexity"]["value"] - 1
        assert f"% | {100 * change:+.1f} ±" in rows[name]
    assert "4-bit cache" in rows and (tmp_path / "quality.png").exists() and str(tmp_path) not in stored
