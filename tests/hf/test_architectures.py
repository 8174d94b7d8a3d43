"""Loaders that choose a class by `config.architectures` get the patched model."""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import transformers
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hf_swa

from ..tiny import close, pair, tokens

PATTERN = hf_swa.Pattern(3, 1)


@pytest.fixture(scope="module")
def folder(saved_model, tmp_path_factory):
    folder = shutil.copytree(saved_model(initializer_range=0.5), tmp_path_factory.mktemp("patched") / "model")
    hf_swa.patch(AutoModelForCausalLM.from_pretrained(folder), PATTERN).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_class_that_a_config_names_loads_the_saved_model(family, head, tmp_path, no_grad):
    pair(family)[0].save_pretrained(tmp_path / "lm")
    model, ids = getattr(transformers, head).from_pretrained(tmp_path / "lm"), tokens(1, 20).cpu()
    model.save_pretrained(tmp_path / "model")
    config = AutoConfig.from_pretrained(tmp_path / "model")
    loaded = getattr(transformers, config.architectures[0]).from_pretrained(tmp_path / "model")
    assert type(loaded) is type(model) and loaded.config.architectures == [type(model).__name__]
    close(loaded(ids)[0], model(ids)[0])
    config.save_pretrained(tmp_path / "config")
    assert json.loads((tmp_path / "config/config.json").read_text())["architectures"] == [type(model).__name__]


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_trl_given_a_path_trains_the_patched_model_against_a_patched_reference(name, folder, tmp_path):
    import trl

    row, config, extra = {
        "SFT": ({"text": "the sun is over a wide river"}, {}, {}),
        "DPO": ({"prompt": "the sun is over", "chosen": " a wide river", "rejected": " the sun"}, {}, {}),
        "GRPO": (
            {"prompt": "the sun is over"},
            {"beta": 0.1, "num_generations": 2, "max_completion_length": 6},
            {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]},
        ),
    }[name]
    quick = {"max_steps": 1, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    args = getattr(trl, f"{name}Config")(tmp_path, report_to=[], **quick, **config)
    trainer = getattr(trl, f"{name}Trainer")(
        str(folder), args=args, train_dataset=Dataset.from_list([row] * 4), **extra
    )
    models = [trainer.model] if name == "SFT" else [trainer.model, trainer.ref_model]
    assert [hf_swa.get_pattern(model) for model in models] == [PATTERN] * len(models)
    loss = trainer.train().training_loss
    if name == "DPO":  # where the policy equals the reference
        assert loss == pytest.approx(0.6931, abs=1e-3)
    assert trainer.state.global_step == 1


def test_a_reference_model_never_has_full_attention_in_silence(saved_model, tmp_path):
    from trl import DPOConfig, DPOTrainer

    policy = hf_swa.patch(AutoModelForCausalLM.from_pretrained(saved_model()), PATTERN)
    data = Dataset.from_list([{"prompt": "the sun is over", "chosen": " a wide river", "rejected": " the sun"}])
    args = DPOConfig(tmp_path, report_to=[], max_steps=1, use_cpu=True, bf16=False, save_strategy="no")
    with pytest.raises(hf_swa.UnsupportedError):
        DPOTrainer(policy, args=args, train_dataset=data).train()


def test_transformers_serve_answers_as_the_patched_model(folder, tmp_path, monkeypatch):
    for package in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    messages, tokenizer = (
        [{"role": "user", "content": "Is the sun over the river?"}],
        AutoTokenizer.from_pretrained(folder),
    )
    ids, model = (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"),
        hf_swa.load(folder),
    )

    def reply():
        return tokenizer.decode(model.generate(**ids, max_new_tokens=12)[0, -12:], skip_special_tokens=True)

    expected = reply()
    hf_swa.unpatch(model)
    assert reply() != expected
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--trust-remote-code", "--device", "cpu", "--host", "127.0.0.1", "--port", str(port)]
    body = json.dumps({"model": str(folder), "messages": messages, "max_tokens": 12, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    with subprocess.Popen([sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *flags]) as server:
        try:
            deadline = time.monotonic() + 300
            while not is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            answer = json.load(
                direct.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}), None, 300)
            )
        finally:
            server.terminate()
    assert answer["choices"][0]["message"]["content"] == expected


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
