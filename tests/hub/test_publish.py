"""Publishing to a stand-in Hub, and loading from it."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, CLIPImageProcessorPil

import hf_swa
from hf_swa.commands import cli
from hf_swa.evaluation import summary
from hf_swa.evaluation.results import read_results
from hf_swa.hub.licence import hub_licence_files, licence_files, licence_of
from hf_swa.hub.manifest import MANIFEST, MESSAGE
from hf_swa.hub.safe_results import LOCAL_MODEL, safe_results

from ..commands.test_commands import QUICK
from ..commands.test_eval_command import write_task
from ..hub_stand_in import TOKEN, put
from ..tiny import close, pair, tiny, tiny_tokenizer, tokens

IDS = tokens(1, 30).cpu()
SECRET = "Zq7 Acme"


def add_fields(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def leaks(repo):
    return [name for name, data in repo.files.items() if name != "tokenizer.json" and re.search(b"Zq7 |Acme", data)]


def test_convert_publish_and_evaluate_against_the_recorded_base(hub, saved_model, text_file, tmp_path, capsys):
    licence = {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"terms", "USE_POLICY.md": b"rules"}
    first = put(hub, "them/base", saved_model(), **licence)
    out = tmp_path / "out"
    results = hf_swa.convert("them/base", out=out, data=text_file, **QUICK)
    for name in (
        "optimizer.pt",
        "train.jsonl",
        "training_args.bin",
        "license_key.txt",
        "report.html",
        "other.safetensors",
    ):
        (out / name).write_text(SECRET)
    with (out / "README.md").open("a") as card:
        card.write("\nMy own words.\n")
    assert cli.main(["publish", str(out), "me/swa", "--dry-run"]) == 0
    assert "model.safetensors" in capsys.readouterr().out and list(hub.repos) == ["them/base"]
    assert cli.main(["publish", str(out), "me/swa"]) == 0
    repo = hub.repos["me/swa"]
    assert repo.private and not leaks(repo)
    assert set(repo.files) == {
        *("README.md", "chat_template.jinja", "config.json", "configuration_hf_swa.py", "generation_config.json"),
        *(
            "bytes.png",
            "heads.png",
            "model.safetensors",
            "needles.png",
            "perplexity.png",
            "report.html",
            "results.json",
        ),
        *("scores.json", "tokenizer.json", "tokenizer_config.json", "LICENSE", "USE_POLICY.md", "pattern.json"),
        MANIFEST,
    }
    assert not any(str(tmp_path.parent).encode() in data for data in repo.files.values())
    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.base_model, card.data.license, len(card.data.eval_results)) == ("them/base", "mit", 1)
    assert card.data.eval_results[0].dataset_name.endswith("at 192 tokens")
    assert 'hf_swa.load("me/swa")' in card.text and "My own words." in card.text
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


def test_no_text_or_path_of_the_users_is_sent_and_every_measurement_is(hub, saved_model, text_file, tmp_path):
    home = tmp_path / f"{SECRET} files"
    base, model = shutil.copytree(saved_model(), home / f"{SECRET} base"), home / f"{SECRET} model"
    (base / "LICENSE.txt").write_text("terms")
    data = shutil.copy(text_file, home / f"{SECRET}.txt")
    hf_swa.train(base, out=model, window=16, steps=1, train_length=64, data=data)
    (variant := home / f"{SECRET} pattern.json").write_text(hf_swa.Pattern(24).to_json())
    write_task(home, "long", f"is the sun over {SECRET} today")
    own = {"needle": f"The code is {SECRET}.", "question": f"What is {SECRET}?", "answer": SECRET}
    harness = {"tasks": "long", "include_path": home, "system_instruction": SECRET, "task_metadata": {SECRET: 1}}
    grid = {"samples": 2, "lengths": [256], "variants": [variant], "data": data}
    results = hf_swa.evaluate(model, out=home / "eval", **own, **harness, **grid)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        add_fields(model / name, _name_or_path=str(base), note={SECRET: 1}, head_room=3)
    assert (model / "seen.json").exists()
    (model / "README.md").write_text(f"---\ntags: [generated_from_trainer]\nbase_model: {base}\n---\nFrom {base}")
    for options in ({}, {"results": home / "eval"}):
        upload = hf_swa.publish(model, "me/swa", **options)
        assert not leaks(repo := hub.repos["me/swa"]) and b'hf_swa.load("me/swa")' in repo.files["README.md"]
    assert upload.left_out["config.json"] == ["_name_or_path", "note"] and "Left out of config.json" in str(upload)
    assert "seen.json" not in repo.files and repo.files["LICENSE.txt"] == b"terms"
    assert json.loads(repo.files["config.json"])["head_room"] == 3
    (tmp_path / "results.json").write_bytes(repo.files["results.json"])
    sent = read_results(tmp_path)
    assert sent["summary"] == results["summary"] and sent["model"]["name"] == LOCAL_MODEL
    assert sent == safe_results(sent)
    named = "\n".join(summary.verdict(results)).replace(model.name, "variant 1").replace(variant.stem, "variant 2")
    assert "\n".join(summary.verdict(sent)) == named
    assert [table.rows for table in summary.tables(sent).values()] == [
        table.rows for table in summary.tables(results).values()
    ]
    close(hf_swa.load("me/swa")(IDS).logits, hf_swa.load(model)(IDS).logits)


def test_an_adapters_starting_text_is_not_sent(hub, saved_model, tmp_path):
    put(hub, "them/base", saved_model(), LICENSE=b"terms")
    words = shutil.copytree(saved_model(), tmp_path / SECRET)
    start = {"prompt_tuning_init": "TEXT", "prompt_tuning_init_text": SECRET, "tokenizer_name_or_path": str(words)}
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, **start)
    model = get_peft_model(hf_swa.patch(AutoModelForCausalLM.from_pretrained("them/base"), window=5), config)
    model.save_pretrained(tmp_path / "adapter")
    assert "LICENSE" in hf_swa.publish(tmp_path / "adapter", "me/prompt").files and not leaks(hub.repos["me/prompt"])
    close(hf_swa.load("me/prompt")(IDS).logits, model(IDS).logits)


def test_an_earlier_upload_is_replaced_whole_and_the_dry_run_lists_how(hub, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = {"default": "old", "tools": "old tools"}
    pair()[0].save_pretrained(tmp_path / "a", max_shard_size="100KB")
    tokenizer.save_pretrained(tmp_path / "a")
    pair(window=7)[0].save_pretrained(tmp_path / "b")
    tiny_tokenizer().save_pretrained(tmp_path / "b")
    put(hub, "me/swa", **{"README.md": b"---\nlicense: mit\n---\n", ".gitattributes": b""})
    assert not hf_swa.publish(tmp_path / "a", "swa", public=True).deleted
    assert AutoTokenizer.from_pretrained("me/swa").chat_template == tokenizer.chat_template
    repo = hub.repos["me/swa"]
    repo.commit(before := repo.files | {"notes.txt": b"mine", "model.gguf": b"mine"})
    plan = hf_swa.publish(tmp_path / "b", "me/swa", public=True, dry_run=True)
    assert repo.files == before and plan.private is False and "(public)" in str(plan)
    assert hf_swa.publish(tmp_path / "b", "me/swa", public=True)._replace(url=None) == plan
    assert plan.deleted == sorted(set(before) - set(repo.files))
    assert plan.replaced == sorted(set(before) & set(plan.files))
    assert all(re.search(f"{name} +deleted", str(plan)) for name in plan.deleted)
    assert set(repo.files) == {*plan.files, "notes.txt", "model.gguf", ".gitattributes"}
    assert AutoTokenizer.from_pretrained("me/swa").chat_template is None


@pytest.mark.parametrize("dry_run", [True, False])
def test_what_we_did_not_upload_is_never_replaced(dry_run, hub, saved_model, tmp_path):
    put(hub, "me/base", saved_model())
    model = hf_swa.patch(AutoModelForCausalLM.from_pretrained("me/base"), window=5)
    model.save_pretrained(tmp_path / "whole")
    get_peft_model(model, LoraConfig()).save_pretrained(tmp_path / "adapter")
    get_peft_model(tiny(), LoraConfig()).save_pretrained(tmp_path / "theirs")
    put(hub, "me/lora", tmp_path / "theirs")
    put(hub, "me/patched", tmp_path / "whole")
    put(hub, "me/gguf", **{"q4.gguf": b"weights"})
    put(hub, "me/words", **{"README.md": b"An essay"})
    heads = {name: repo.head for name, repo in hub.repos.items()}
    for folder, repo, message in [
        ("adapter", "me/base", "this adapter's base model"),
        ("adapter", "me/patched", "a whole model"),
        ("adapter", "me/lora", "did not upload .adapter_config.json"),
        ("whole", "me/base", "did not upload .config.json"),
        ("whole", "me/lora", "did not upload"),
        ("whole", "me/gguf", "q4.gguf"),
        ("whole", "me/words", "README.md"),
    ]:
        with pytest.raises(hf_swa.InputError, match=message):
            hf_swa.publish(tmp_path / folder, repo, public=True, dry_run=dry_run)
    with pytest.raises(hf_swa.InputError, match="exists and is public"):
        hf_swa.publish(tmp_path / "whole", "me/patched", dry_run=dry_run)
    assert {name: repo.head for name, repo in hub.repos.items()} == heads


@pytest.mark.parametrize("has_manifest", [True, False])
def test_what_was_added_or_changed_on_the_hub_is_never_lost(has_manifest, hub, tmp_path):
    pair()[0].save_pretrained(tmp_path / "a", max_shard_size="100KB")
    (tmp_path / "a/NOTICE").write_text("of the first base")
    pair(window=7)[0].save_pretrained(tmp_path / "b")
    (tmp_path / "b/LICENSE").write_text("terms")
    hf_swa.publish(tmp_path / "a", "me/first")
    first = dict(hub.repos["me/first"].files)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in first.items() if name != MANIFEST}
    assert json.loads(first[MANIFEST]) == {"format_version": 1, "files": hashes}
    put(hub, "me/swa", **{"COPYING": b"mine"})
    repo, shard = hub.repos["me/swa"], next(name for name in first if name.endswith(".safetensors"))
    sent = first if has_manifest else {name: first[name] for name in hashes}
    repo.commit(uploaded := repo.files | sent, "Squashed" if has_manifest else MESSAGE)
    for name in (
        "README.md",
        "LICENSE",
        "chat_template.json",
        "config.json",
        shard,
        "model-00001-of-00099.safetensors",
    ):
        repo.commit(edited := uploaded | {name: b"mine"})
        with pytest.raises(hf_swa.InputError, match=rf"did not upload \({name}\)"):
            hf_swa.publish(tmp_path / "b", "me/swa", public=True)
        assert repo.files == edited
    repo.commit(uploaded | {"LICENSE.md": b"mine", "README.md": b"My card"})
    (tmp_path / "b/README.md").write_bytes(b"My card")
    upload = hf_swa.publish(tmp_path / "b", "me/swa", public=True)
    assert set(repo.files) == {*upload.files, "COPYING", "LICENSE.md"} and {"NOTICE", shard} < set(upload.deleted)
    assert repo.files["README.md"] == b"My card" and hf_swa.get_pattern(hf_swa.load("me/swa")).window == 7


def test_what_quantized_weights_were_calibrated_on_is_not_sent(hub, tmp_path):
    pair()[0].save_pretrained(tmp_path / "a")
    meta = {"quantizer": ["gptqmodel:5.0.0"], "damp": 0.1}
    stored = {"bits": 4, "group_size": 32, "format": "gptq_v2", "modules_in_block_to_quantize": [["mlp.up_proj"]]}
    stored |= {"quant_method": "gptq", "pack_dtype": "int32", "dynamic": {"-:.*down.*": {}}}
    private = {"dataset": [SECRET], "tokenizer": f"/{SECRET}", "meta": meta | {"offload_to_disk_path": SECRET}}
    add_fields(tmp_path / "a/config.json", quantization_config=stored | private)
    assert "quantization_config.dataset" in hf_swa.publish(tmp_path / "a", "me/swa").left_out["config.json"]
    sent = json.loads(hub.repos["me/swa"].files["config.json"])["quantization_config"]
    assert not leaks(hub.repos["me/swa"]) and sent == stored | {"meta": meta}


def test_a_quantized_upload_computes_the_same(hub, saved_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head", "mlp"])
    model = AutoModelForCausalLM.from_pretrained(saved_model(), quantization_config=config, device_map="cpu")
    hf_swa.patch(model, window=5).save_pretrained(tmp_path / "a")
    assert not hf_swa.publish(tmp_path / "a", "me/swa").left_out
    close(*(hf_swa.load(path, device_map="cpu")(IDS).logits for path in ("me/swa", tmp_path / "a")))


def test_a_processor_is_sent_without_notes(hub, tmp_path):
    pair()[0].save_pretrained(folder := tmp_path / "a")
    images = CLIPImageProcessorPil(size={"shortest_edge": 9}, crop_size=7, image_mean=[0.1, 0.2, 0.3])
    images.save_pretrained(folder)
    clean, notes = (
        json.loads(images.to_json_string()),
        {"note": {SECRET: 1}, "_name_or_path": SECRET, "hf_token": SECRET},
    )
    add_fields(folder / "preprocessor_config.json", **notes)
    own = {"processor_class": "LlavaProcessor", "image_token": "<image>", "vision_feature_select_strategy": "full"}
    (folder / "processor_config.json").write_text(json.dumps(own | notes | {"image_processor": clean | notes}))
    hf_swa.publish(folder, "me/swa")
    assert not leaks(repo := hub.repos["me/swa"]) and json.loads(repo.files["preprocessor_config.json"]) == clean
    assert json.loads(repo.files["processor_config.json"]) == own | {"image_processor": clean}
    assert CLIPImageProcessorPil.from_pretrained("me/swa").to_dict() == images.to_dict()


def test_licences_are_found_by_name_and_by_the_cards_link(hub, tmp_path):
    licences = {"LICENSE-LLAMA", "LICENSE-APACHE-2.0.txt", "LICENSE_GEMMA.md", "license-llama3.1.txt", "LICENSE.MIT"}
    licences |= {"Tongyi Qianwen LICENSE AGREEMENT", "THIRD_PARTY_NOTICES.md", "Notice.txt", "our-rules.pdf"}
    others = {"license_key.txt", "LICENSE_KEY", "license_plates.txt", "LICENSES.csv", "LICENSE.py", "rules.pdf"}
    for name in licences | others:
        (tmp_path / name).write_text("terms")
    (tmp_path / "README.md").write_text("---\nlicense: other\nlicense_link: ./our-rules.pdf\n---\n")
    put(hub, "them/base", tmp_path)
    assert set(licence_files(tmp_path)) == set(hub_licence_files("them/base", None, ())) == licences
    assert licence_of(str(tmp_path)) == {"license": "other", "license_link": "our-rules.pdf"}


def test_a_stock_checkpoint_replaces_its_own_upload(hub, saved_model):
    for seed in (0, 1):
        hf_swa.publish(saved_model(seed=seed), "me/stock")
    assert hub.repos["me/stock"].files["model.safetensors"] == (saved_model(seed=1) / "model.safetensors").read_bytes()


def test_a_dry_run_without_the_hub_claims_no_visibility(hub, tmp_path, monkeypatch):
    pair()[0].save_pretrained(tmp_path / "a")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    plan = hf_swa.publish(tmp_path / "a", "me/swa", dry_run=True)
    assert plan.private is None and "README.md" in plan.files and "private" not in str(plan)
    with pytest.raises(ConnectionError, match="cannot reach the Hub"):
        hf_swa.publish(tmp_path / "a", "me/swa")


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("---\nlicense: [mit\n---\n", "metadata at the top"),
        ("---\n- a list\n---\n", "metadata at the top"),
        ("---\nmodel-index: 3\n---\n", "metadata at the top"),
        ("---\nbase_model: /models/a\n---\n", "is not a model id"),
        (f"Hello\n{TOKEN}", "line 2 .* holds a Hub token"),
    ],
)
def test_a_bad_card_is_refused(card, message, hub, tmp_path):
    pair()[0].save_pretrained(tmp_path / "a")
    (tmp_path / "a/README.md").write_text(card)
    with pytest.raises(hf_swa.InputError, match=message):
        hf_swa.publish(tmp_path / "a", "me/swa")
    assert not any(repo.files for repo in hub.repos.values())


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


def test_stock_pushes_keep_the_pattern_and_send_no_record_of_trained_text(hub, tmp_path):
    pair()[0].save_pretrained(tmp_path / "trained")
    (tmp_path / "trained/seen.json").write_text(SECRET)
    model = hf_swa.load(tmp_path / "trained")
    model.push_to_hub("me/pushed")
    model.save_pretrained(tmp_path / "saved", push_to_hub=True)
    for name in ("me/pushed", "me/saved"):
        assert "configuration_hf_swa.py" in hub.repos[name].files and not leaks(hub.repos[name])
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
    hf_swa.publish(Path(__file__).parents[1] / "format_1/checkpoint", "me/lora")
    assert hf_swa.get_pattern(hf_swa.load("me/lora")).window == 3
    assert "auto_map" in json.loads(hub.repos["me/lora"].files["config.json"])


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
