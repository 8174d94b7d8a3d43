"""`--prompts` and the rivals, end to end."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_swa
from hf_swa.data.prompts import chat_ids
from hf_swa.evaluation import replies
from hf_swa.evaluation.reading import Reader
from hf_swa.hub.bundle import Bundle

from ..data.test_traffic import TOKENIZER, saved, turns
from .test_commands import run, without_pictures  # noqa: F401
from .test_eval_command import ONE

SECRET = "<script>Zebra {{ 7 }}"


@pytest.mark.usefixtures("without_pictures", "no_grad")
def test_the_figures_are_those_of_plain_forwards_and_a_killed_run_resumes(saved_model, tmp_path, monkeypatch, capsys):
    rows = [turns("Why is it so?" * 5, "Yes, it is."), turns("Hi", "No"), turns("Tell me more." * 25)]
    options = {"window": 32, "prompts": saved(tmp_path / "a.jsonl", rows).name, "max_new_tokens": 5, **ONE}
    compare, calls = replies.compare, []

    def killed_once(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return compare(*arguments)

    monkeypatch.setattr(replies, "compare", killed_once)
    assert run("eval", saved_model(), out=tmp_path / "out", **options) == 130
    results = hf_swa.evaluate(saved_model(), out=tmp_path / "out", **options)
    assert len(calls) == 4 * len(rows) + 1
    original, patched = (AutoModelForCausalLM.from_pretrained(saved_model()) for _ in range(2))
    hf_swa.patch(patched, window=32)
    kl, same = [], []
    for row in rows:
        prompt, ids = chat_ids(TOKENIZER, row["messages"][:1]), torch.tensor([chat_ids(TOKENIZER, row["messages"])])
        if len(row["messages"]) == 1:
            ids = original.generate(ids, max_new_tokens=5, do_sample=False)
        was, now = (model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in (original, patched))
        kl += (was.exp() * (was - now)).sum(-1).tolist()
        same += (was.argmax(-1) == now.argmax(-1)).tolist()
    found = results["summary"]["prompts"]
    assert (found["kl"], found["top1"]) == pytest.approx((sum(kl) / len(kl), sum(same) / len(same)), rel=1e-3)
    assert found["within_window"] == 1 and [each["up_to"] for each in found["lengths"]] == [256, 512]
    int8, int4 = (each["kl"] for each in found["rivals"])
    assert 0 < found["precision"]["kl"] < found["kl"] and 0 < int8 < int4
    assert run("eval", saved_model(), out=tmp_path / "out", fail_under=0.99, **options) == 1
    assert "likeliest tokens on your prompts" in capsys.readouterr().err
    for rival in results["rivals"]:
        reader = Reader(hf_swa.patch(patched, hf_swa.Pattern.from_dict(rival["pattern"])))
        reader.read([3] * 96, 0)
        assert 0.7 * rival["cache_bytes"][0]["bytes"] < reader.cache.nbytes <= rival["cache_bytes"][0]["bytes"]
    monkeypatch.delattr("hf_swa.evaluation.scoring._answer_readers")
    again = hf_swa.evaluate(saved_model(), out=tmp_path / "out", **options | {"max_new_tokens": 2})
    assert again["summary"]["prompts"]["tokens"] == found["tokens"] - 3


def test_convert_scores_only_held_out_prompts_shows_them_as_text_and_never_sends_them(saved_model, tmp_path):
    rows = [turns(f"{SECRET} number {i}, and why is that so?", "It is the river.") for i in range(16)]
    path, out = saved(tmp_path / "Zebra.jsonl", rows).name, tmp_path / "out"
    quick = {"window": 16, "full": 0, "steps": 1, "train_length": 128, "samples": 1, "lengths": [300]}
    results = hf_swa.convert(saved_model(), out=out, data=path, prompts=path, max_new_tokens=4, **quick)
    assert results["summary"]["prompts"]["count"] in (4, 5) and list(results["summary"]["tasks"])[1] == "many-shot"
    page, card = (out / "report.html").read_text(), (out / "README.md").read_text()
    assert "&lt;script&gt;Zebra {{ 7 }}" in page and "<script>" not in page and "<mark>" in page
    assert "4-bit cache" in page and "4-bit cache" in card and "Zebra" not in card and "prompts" not in card
    (out / "README.md").unlink()
    (bundle := Bundle(out, None)).add_licence_and_card("me/swa", is_online=False)
    assert "vllm serve" in card and b"vllm serve me/swa" in bundle.files["README.md"]
    sent = [x if isinstance(x, bytes) else x.read_bytes() for x in bundle.files.values()]
    assert "bytes.png" in bundle.files and not any(b"Zebra" in content for content in sent)
    published = json.loads(bundle.files["results.json"])
    assert published["prompts"] is None and published["rivals"] == results["rivals"]
