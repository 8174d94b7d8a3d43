"""Publishing to a stand-in Hub, and loading from it."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import hf_swa
from hf_swa import cli
from hf_swa.checkpoint.scrubbing import scrub

from .hub import TOKEN, Repo
from .models import close, pair, tiny, tokens
from .test_commands import QUICK

IDS = tokens(1, 30).cpu()


def put(hub, name, folder, **extra):
    repo = hub.repos.setdefault(name, Repo(False))
    repo.commit({path.name: path.read_bytes() for path in folder.iterdir()} | extra)
    return repo.head


def test_convert_publish_and_evaluate_against_the_recorded_base(hub, saved_model, text_file, tmp_path, capsys):
    first = put(hub, "them/base", saved_model(), **{"README.md": b"---\nlicense: mit\n---\n"})
    out = tmp_path / "out"
    results = hf_swa.convert("them/base", out=out, data=text_file, **QUICK)
    for name in ("optimizer.pt", "train.jsonl", "training_args.bin", ".env", "notes.txt", "other.safetensors"):
        (out / name).write_text(TOKEN)
    with (out / "README.md").open("a") as card:
        card.write(
            f"\nFrom {text_file} and C:\\Users\\me\\book.txt with {TOKEN}; see https://x.org/tmp/a, [b](/docs/c).\n"
        )
    assert cli.main(["publish", str(out), "me/swa", "--dry-run"]) == 0
    assert "model.safetensors" in capsys.readouterr().out and list(hub.repos) == ["them/base"]
    assert cli.main(["publish", str(out), "me/swa"]) == 0
    repo = hub.repos["me/swa"]
    assert repo.private
    assert sorted(repo.files) == [
        *("README.md", "chat_template.jinja", "config.json", "configuration_hf_swa.py", "generation_config.json"),
        *("heads.png", "model.safetensors", "needles.png", "perplexity.png", "report.html", "results.json"),
        *("scores.json", "tokenizer.json", "tokenizer_config.json"),
    ]
    assert not any(secret.encode() in data for data in repo.files.values() for secret in (TOKEN, str(tmp_path.parent)))
    assert all(data == (out / name).read_bytes() for name, data in repo.files.items() if name != "README.md")
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.base_model, card.data.license, len(card.data.eval_results)) == ("them/base", "mit", 1)
    assert 'hf_swa.load("me/swa")' in card.text
    assert "From text.txt and book.txt with [removed]; see https://x.org/tmp/a, [b](/docs/c)." in card.text
    close(hf_swa.load("me/swa")(IDS).logits, hf_swa.load(out)(IDS).logits)
    hf_swa.patch(
        AutoModelForCausalLM.from_pretrained(saved_model()), hf_swa.Pattern.from_dict(results["pattern"])
    ).save_pretrained(out)
    with pytest.raises(ValueError, match="other weights"):
        hf_swa.publish(out, "me/swa")
    put(hub, "them/base", saved_model(seed=1))
    grid = {"samples": 2, "lengths": [96, 192], "needle_tasks": "multikey"}
    again = hf_swa.evaluate("me/swa", out=tmp_path / "again", data=text_file, **grid)
    assert again["model"]["revision"] == first
    assert [again[side]["needle"] for side in ("before", "after")] == [
        results[s]["needle"] for s in ("before", "after")
    ]


def test_revisions_shards_and_visibility(hub, tmp_path):
    first, second = pair(window=4)[0].cpu(), hf_swa.patch(tiny(seed=1).cpu(), window=7)
    first.save_pretrained(tmp_path / "a")
    second.save_pretrained(tmp_path / "b", max_shard_size="50KB")
    hf_swa.publish(tmp_path / "a", "me/swa", public=True)
    revision = hub.repos["me/swa"].head
    with pytest.raises(ValueError, match="exists and is public"):
        hf_swa.publish(tmp_path / "b", "me/swa")
    assert hub.repos["me/swa"].head == revision
    hf_swa.publish(tmp_path / "b", "me/swa", public=True)
    assert b"has not been evaluated" in hub.repos["me/swa"].files["README.md"]
    for load in (hf_swa.load, AutoModelForCausalLM.from_pretrained):
        close(load("me/swa")(IDS).logits, second(IDS).logits)
        close(load("me/swa", revision=revision)(IDS).logits, first(IDS).logits)


def test_stock_pushes_keep_the_pattern(hub, tmp_path):
    model = pair()[0].cpu()
    model.push_to_hub("me/pushed")
    model.save_pretrained(tmp_path / "saved", push_to_hub=True)
    for name in ("me/pushed", "me/saved"):
        assert "configuration_hf_swa.py" in hub.repos[name].files
        close(hf_swa.load(name)(IDS).logits, model(IDS).logits)


def test_an_adapter_keeps_its_bases_revision(hub, saved_model, tmp_path):
    revisions = [put(hub, "them/base", saved_model(seed=seed)) for seed in (0, 1)]
    AutoModelForCausalLM.from_pretrained("them/base")
    base = AutoModelForCausalLM.from_pretrained("them/base", revision=revisions[0])
    model = get_peft_model(hf_swa.patch(base, window=5), LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == revisions[0]
    assert list(hf_swa.publish(tmp_path / "adapter", "me/lora").files)[0] == "README.md"
    close(hf_swa.load("me/lora")(IDS).logits, model(IDS).logits)
    with pytest.raises((KeyError, ValueError), match="hf_swa.load"):
        AutoModelForCausalLM.from_pretrained("me/lora")
    hf_swa.publish(Path(__file__).parent / "format_1/checkpoint", "me/lora")
    assert hf_swa.get_pattern(hf_swa.load("me/lora")).window == 3
    assert "auto_map" in json.loads(hub.repos["me/lora"].files["config.json"])


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (r"C:\Users\tom\acme\b.txt", "b.txt"),
        ("file:///home/al/b.txt, <i>/gpfs/al/c</i>, **/home/al**", "b.txt, <i>c</i>, **~**"),
        ("see\n/home/jürgen/acme/b.txt", "see\nb.txt"),
        *((same, same) for same in ("/dev/null", "https://a.org/home/b", "a/tmp/b/c", r"\n\n", "</td></tr>")),
    ],
)
def test_local_paths_are_removed_and_nothing_else(text, clean):
    assert scrub("README.md", text) == clean
    assert json.loads(scrub("results.json", json.dumps({"note": [text]}))) == {"note": [clean]}
    config = {"chat_template": text, "name_or_path": "/x/My Files/model"}
    assert json.loads(scrub("tokenizer_config.json", json.dumps(config))) == config | {"name_or_path": "model"}


def test_what_cannot_be_published_is_refused(hub, saved_model, tmp_path, monkeypatch):
    pair()[0].save_pretrained(tmp_path / "good")
    shutil.copytree(tmp_path / "good", tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    local = hf_swa.patch(AutoModelForCausalLM.from_pretrained(saved_model()), window=4)
    get_peft_model(local, LoraConfig()).save_pretrained(tmp_path / "adapter")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    for folder, repo, message in [
        ("missing", "me/x", "no folder"),
        (".", "me/x", "holds no checkpoint"),
        ("empty", "me/x", "lacks the weights"),
        ("adapter", "me/x", "not on the Hub"),
        ("good", "me/x/y", "not a Hub repository name"),
        ("good", "me/x", "hf auth login"),
    ]:
        with pytest.raises(ValueError, match=message):
            hf_swa.publish(tmp_path / folder, repo)
    assert not hub.repos
