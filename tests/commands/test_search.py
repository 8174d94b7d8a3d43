"""`convert --keep`, and a budget without a window, on a tiny model."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_swa
from hf_swa.adapt import calibration, objectives
from hf_swa.commands import screen, search
from hf_swa.commands.eval_spec import EvalSpec
from hf_swa.commands.job import Job
from hf_swa.data.shipped import ShippedText
from hf_swa.data.traffic import Prompt
from hf_swa.evaluation import keeping
from hf_swa.evaluation.summary import as_text
from hf_swa.hub.bundle import Bundle
from hf_swa.hub.source import ModelSource

from ..data.test_traffic import TOKENIZER, saved, turns
from ..tiny import close, tokens
from .test_commands import contents, run, untimed, without_pictures  # noqa: F401

QUICK = {"effort": "low", "calibration_steps": 2, "steps": 2, "samples": 1, "kv_length": 160, "rivals": False}
STORED = {"keep": 0.5, "window": 16, "kv_dtype": "int8", "steps": 0}
TESTS = Path(__file__).parents[1]


@pytest.fixture
def quick(text_file):
    return QUICK | {"data": text_file}


@pytest.fixture
def chats(tmp_path):
    rows = [turns(f"Zebra {i}, and why is that so? " * (2 + i % 3), "It is the river, today." * 2) for i in range(12)]
    return saved(tmp_path / "Zebra.jsonl", rows).name


def test_the_winner_is_confirmed_on_other_prompts_saved_drawn_and_kept_private(saved_model, quick, chats, tmp_path):
    options = quick | {"keep": 0.3, "prompts": chats, "card_memory": "1GiB", "rivals": True}
    results = hf_swa.convert(saved_model(), out=(out := tmp_path / "out"), **options)
    found, pattern = results["search"], hf_swa.get_pattern(hf_swa.load(out))
    winner, shown = found["confirmations"][-1], hf_swa.inspect(out, length=160, card_memory="1GiB")
    assert (winner["window"], winner["full_heads"]) == (pattern.window, pattern.num_full_heads)
    assert winner["bytes"] == shown["after"]["allocated_kv_bytes"] < found["whole_bytes"]
    assert winner["kept"] == keeping.shares(results) and min(winner["kept"].values()) >= 0.3
    assert results["serving"]["after"] == shown["serving"]["requests"]["after"]
    assert (found["prompts"], results["summary"]["prompts"]["count"]) == (6, 6)
    assert {"int4", "int8"} <= {each["kv_dtype"] for each in found["candidates"] if each["plain"]}
    page, bundle = (out / "report.html").read_text(), Bundle(out, None)
    assert all(words in page for words in ("The smallest cache found", "All candidates", "vLLM has room for"))
    sent = [x if isinstance(x, bytes) else x.read_bytes() for x in bundle.files.values()]
    assert not any(b"Zebra" in content or b"your prompts" in content for content in sent)
    assert "your prompts" not in (out / "README.md").read_text()


@pytest.mark.usefixtures("without_pictures")
def test_a_budget_trains_finalists_calibrates_once_and_resumes_from_any_stage(
    saved_model, quick, tmp_path, monkeypatch, capsys
):
    options = quick | {"kv_budget": 0.3, "sinks": 2, "kv_dtype": "int8"}
    monkeypatch.setattr(screen.Screen, "kept", favouring_the_trained(screen.Screen.kept))
    expected = hf_swa.convert(saved_model(), out=tmp_path / "whole", **options)
    assert "Screen the candidates" in capsys.readouterr().err
    winner, ids = expected["search"]["confirmations"][0], tokens(1, 60).cpu()
    assert winner["trained"] and winner["bytes"] <= 0.3 * expected["search"]["whole_bytes"]
    assert expected["pattern"]["sinks"] == 2 and {x["kv_dtype"] for x in expected["search"]["candidates"]} == {"int8"}
    close(hf_swa.load(tmp_path / "whole/adapter")(ids).logits, hf_swa.load(tmp_path / "whole")(ids).logits, 1e-3)
    for module, name in ((screen, "perplexity"), (objectives, "self_distillation"), (keeping, "shares")):
        with monkeypatch.context() as patched:
            patched.setattr(module, name, interrupt)
            assert run("convert", saved_model(), out=tmp_path / "out", **flags_of(options)) == 130
        monkeypatch.setattr(calibration, "score_heads", interrupt)
    assert untimed(hf_swa.convert(saved_model(), out=tmp_path / "out", **options)) == untimed(expected)
    before = contents(tmp_path / "out")
    assert run("convert", saved_model(), out=tmp_path / "out", **flags_of(options | {"samples": 2})) == 2
    assert contents(tmp_path / "out") == before and not (tmp_path / "out/.hf-swa/finalists").exists()
    assert hf_swa.convert(saved_model(), out=tmp_path / "out", ranks=2, **options)["serving"]["ranks"] == 2


def measured(found, candidates):
    """Which trains each while the one before is still the checkpoint."""
    return (each for each in candidates if found.kept(each, "perplexity"))


def interrupt(*_, **__):
    raise KeyboardInterrupt


def flags_of(options):
    return {"no_rivals": True} | {name: value for name, value in options.items() if name != "rivals"}


def favouring_the_trained(kept):
    """Two steps on a random model may as well do harm."""
    return lambda self, candidate, measure: kept(self, candidate, measure) * (0.9 if candidate.trained else 0.5)


@pytest.mark.usefixtures("without_pictures")
def test_a_winner_that_is_not_confirmed_gives_way_and_a_kill_between_them_resumes(
    saved_model, quick, tmp_path, monkeypatch
):
    def proposals(self, keep):
        yield from (each._replace(trained=True) for each in self.ladders[0][:2])
        yield next(each for each in self.tops if each.pattern.kv_dtype == "int8")

    def only_int8(results, *_, **__):
        return [] if results["pattern"]["kv_dtype"] == "int8" else ["made up"]

    options, out = quick | {"keep": 0.5, "window": 16}, tmp_path / "out"
    monkeypatch.setattr(search, "shortfalls", only_int8)
    monkeypatch.setattr(search.Search, "smallest", lambda self, keep: measured(self, proposals(self, keep)))
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("hf_swa.commands.output.OutputFolder.forget", interrupt)
        hf_swa.convert(saved_model(), out=out, **options)
    results = hf_swa.convert(saved_model(), out=out, **options)
    first, _, last = results["search"]["confirmations"]
    assert not (out / "adapter").exists() and results["settings"]["training_steps"] == 0
    assert first["shortfalls"] and first["bytes"] < last["bytes"] and first["kept"] != last["kept"]
    assert hf_swa.get_pattern(hf_swa.load(out)).to_dict() == results["pattern"] == results["after"]["pattern"]
    assert last["plain"] and "a plain rounded cache alone is the better choice" in as_text(results)


@pytest.mark.usefixtures("without_pictures")
def test_if_nothing_passes_it_shows_the_nearest_and_exits_with_1(saved_model, quick, chats, tmp_path, capsys):
    options = quick | {"keep": 0.999, "kv_dtype": "int4", "steps": 0, "prompts": chats}
    assert run("convert", saved_model(), out=tmp_path / "out", **flags_of(options)) == 1
    printed = capsys.readouterr()
    assert "Confirmation" in printed.out and "The nearest is" in printed.err and "a share of at most" in printed.err
    with pytest.raises(hf_swa.QualityError, match="No candidate was confirmed to keep 99.9%") as error:
        hf_swa.convert(saved_model(), out=tmp_path / "out", **options)
    assert error.value.results == json.loads((tmp_path / "out/results.json").read_text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 95}, "keep must be a share"),
        ({"keep": 0.9, "kv_length": None}, "keep needs the length"),
        ({"keep": 0.9, "kv_length": 513}, "within the model's context"),
        ({"keep": 0.9, "full": 0.25}, "give either keep"),
        ({"keep": 0.9, "kv_budget": 0.25}, "give either keep"),
        ({"kv_budget": 0.25, "full_layers": [0]}, "give either kv_budget"),
        ({"kv_budget": 0.01}, "a larger --kv-budget"),
        ({"keep": 0.9, "window": 200}, "must be under the 160 tokens"),
        ({"keep": 0.9, "window": 140}, "a smaller --window"),
        ({"keep": 0.9, "ranks": 2**20 + 1}, "do not divide"),
        ({"keep": 0.9, "prompts": ["Hello"] * 9}, "4 different prompts"),
        ({"keep": 0.9, "window": 64, "prompts": list("abcdef")}, "too few of your prompts are longer"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, saved_model, tmp_path):
    if rows := options.get("prompts"):
        options = options | {"prompts": saved(tmp_path / "a.jsonl", list(map(turns, rows))).name}
    with pytest.raises(hf_swa.InputError, match=message):
        hf_swa.convert(saved_model(), out=tmp_path / "out", **QUICK | options)
    assert not (tmp_path / "out").exists()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=30), st.integers(1, 8))
def test_no_prompt_is_both_searched_and_confirmed_on(rows, most):
    prompts = [Prompt(str(index), ids, [], 1) for index, ids in enumerate(rows)]
    own, others = ([tuple(x.ids) for x in part] for part in screen.divide_prompts(prompts, most))
    distinct = set(map(tuple, rows))
    assert len(own) == len(set(own)) == min(len(distinct) // 2, most) and set(others) == distinct - set(own)


def test_the_search_has_text_and_questions_of_its_own(saved_model, quick, tmp_path):
    job = Job("convert", tmp_path / "out", saved_model(), quick | {"keep": 0.9})
    whole = list((spec := EvalSpec(job, job.source)).text)
    own = search.SearchSpec(job, job.space, spec).screen
    assert own.text and own.text + spec.text == whole and spec.pieces == spec.text
    assert own.grid.questions("multikey", 160, 0, whole) != spec.grid.questions("multikey", 160, 0, whole)
    usual, spare = (set(ShippedText(TOKENIZER, spare).manual.split("\n\n")) for spare in (False, True))
    assert len(spare) > 300 and not usual & spare


@pytest.mark.usefixtures("without_pictures")
def test_a_stored_search_resumes_from_its_measurements(saved_model, quick, tmp_path, monkeypatch):
    """The files in tests/format_2/search are never regenerated."""
    model, work = ModelSource(saved_model()), shutil.copytree(TESTS / "format_2/search", tmp_path / ".hf-swa")
    record = json.loads((work / "job.json").read_text())
    record["job"] |= {"model": model.path, "model_version": model.fingerprint()}
    (work / "job.json").write_text(json.dumps(record))
    monkeypatch.setattr(calibration, "score_heads", interrupt)
    monkeypatch.setattr(screen, "perplexity", interrupt)
    results = hf_swa.convert(model.path, out=tmp_path, **quick | STORED)
    assert results["search"]["confirmations"][0]["kv_dtype"] == "int8"


def test_a_stored_search_opens(tmp_path):
    """tests/format_3/search.json is never regenerated."""
    results = hf_swa.report(TESTS / "format_3/search.json", out=tmp_path / "out")
    assert results["search"] == json.loads((TESTS / "format_3/search.json").read_text())["search"]
    assert "The best quality found within" in (tmp_path / "out/report.html").read_text()
