"""Recipes, objectives, and training on more than one process."""

import itertools
import os
import socket
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import hf_swa
from hf_swa.adapt import losses, objectives
from hf_swa.adapt.lora import add_adapter
from hf_swa.commands import cli, recipes

from ..commands.test_commands import flags
from ..runtime.test_masks import LargestTensor
from ..runtime.test_training import gradients
from ..tiny import DEVICE, close, pair, tiny, tokens

FAMILY = {"gpt2": "gpt2", "smollm2": "llama", "llama3": "llama", "qwen3": "qwen3"}
SMALL = {"window": 16, "train_length": 128, "steps": 2}


def adapter(folder):
    return load_file(folder / "adapter/adapter_model.safetensors")


@pytest.mark.parametrize("name", recipes.shipped())
def test_each_recipe_runs_on_a_tiny_model_of_its_family(name, saved_model, text_file, chat_file, tmp_path):
    model = saved_model(FAMILY[name.split("-")[0]])
    options = flags(**SMALL, data=chat_file if "chat" in name else text_file, calibration_steps=2, out=tmp_path)
    assert cli.main(["train", str(model), "--recipe", name, *options]) == 0
    trained, original = hf_swa.load(tmp_path), AutoModelForCausalLM.from_pretrained(model)
    assert (hf_swa.get_pattern(trained).window, hf_swa.get_pattern(trained).num_full_heads) == (16, 3)
    moved = {key: (weight - original.state_dict()[key]).abs().max() for key, weight in trained.state_dict().items()}
    assert all(("attn" in key and "weight" in key) for key, change in moved.items() if change)
    assert 0 < max(moved.values()) < 0.01


def test_a_recipe_file_names_its_model_and_flags_override_its_keys(saved_model, text_file, tmp_path):
    text = (
        f"\ufeffModel: {saved_model()}\r\nwindow: 99\r\nfull: 0.5\r\n\r\nlearning-rate: 1e-3\r\ndata: {text_file}\r\n"
    )
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    pattern = hf_swa.train(tmp_path / "mine.yaml", out=tmp_path / "out", full_layers=[1], **SMALL)
    assert pattern == hf_swa.Pattern(16, 4, {1: range(4)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "unknown key 'lerning_rate'; did you mean 'learning_rate'"),
        ("format_version: 2", "upgrade"),
        ("window: [", "not valid YAML"),
        ("", "mapping"),
        ("window: 8", "give a model"),
        ("model: m\nobjective: sft", "'distill', 'lm' or 'chat', got 'sft'"),
        ("model: m\nwindow: yes", "window must be a whole number, got True"),
        ("model: m\nwindow: 1.5", "window must be a whole number, got 1.5"),
        ("model: m\nload_in_4bit: maybe", "true or false"),
    ],
)
def test_a_bad_recipe_names_the_cause(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        hf_swa.train(recipe=tmp_path / "bad.yaml", out=tmp_path / "out")


def test_unknown_names_suggest_the_nearest(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'gpt2-distill'"):
        hf_swa.train(recipe="gpt2-distil", out=tmp_path)
    with pytest.raises(ValueError, match="did you mean 'steps'"):
        hf_swa.train("gpt2-distill", out=tmp_path, step=3)


def test_losses_in_pieces_equal_whole_ones_and_never_hold_all_logits(monkeypatch):
    monkeypatch.setattr(losses, "ROWS_AT_ONCE", 16)
    adapted = add_adapter(pair(config={"vocab_size": 4000, "initializer_range": 0.2})[0], 4, None)
    model, ids = adapted.get_base_model(), tokens(1, 100)
    weights = torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.05)
    positions = torch.arange(100, device=DEVICE)[None]
    scored, retrieved = positions < 99, positions >= 60
    teacher = tiny(vocab_size=4000, initializer_range=0.2)(ids).logits.detach().log_softmax(-1)

    def divergence(rows):
        return (teacher.exp() * (teacher - model(ids).logits.log_softmax(-1))).sum(-1)[rows].mean()

    whole = {
        objectives.next_token: lambda: model(ids, labels=ids).loss,
        objectives.self_distillation: lambda: divergence(retrieved) + objectives.TEXT_WEIGHT * divergence(scored),
    }
    assert divergence(retrieved) > 0.1
    for objective, expected in whole.items():
        with LargestTensor() as largest:
            loss = objective(model.lm_head, model, None, ids, positions, scored, retrieved)["loss"]
            actual = gradients(weights, loss)
        assert largest.elements <= 64 * 4000  # the head's weights; the logits would be 100 x 4000
        close(loss, expected())
        close(actual, gradients(weights, expected()))


@pytest.mark.parametrize("objective", ["distill", "lm", "chat"])
def test_each_objective_improves_what_it_aims_at(objective, saved_model, text_file, chat_file, tmp_path):
    options = {**SMALL, "steps": 60, "learning_rate": 1e-3, "data": chat_file if objective == "chat" else text_file}
    hf_swa.train(saved_model(), out=tmp_path, objective=objective, **options)
    text = "user: Say word 99 of the list, please.</s>assistant: It is the river.</s>"
    text = text if objective == "chat" else "today. the river is a wide sun over the " * 6
    ids = AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt").input_ids
    teacher = AutoModelForCausalLM.from_pretrained(saved_model())
    count = 12 if objective == "chat" else 100
    target = teacher(ids).logits[0, -count - 1 : -1].softmax(-1)

    def error(model):
        logits = model(ids).logits[0, -count - 1 : -1].log_softmax(-1)
        if objective == "distill":
            return torch.nn.functional.kl_div(logits, target, reduction="batchmean")
        return torch.nn.functional.nll_loss(logits, ids[0, -count:])

    assert error(hf_swa.load(tmp_path)) < 0.9 * error(hf_swa.patch(teacher, window=16))


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(saved_model, text_file, tmp_path, monkeypatch):
    step, original = itertools.count(1), objectives.cross_entropy
    monkeypatch.setattr(objectives, "cross_entropy", lambda *a: original(*a) * (torch.nan if next(step) == 4 else 1))
    with pytest.raises(FloatingPointError, match="step 4; the last good checkpoint is .*checkpoint-2"):
        hf_swa.train(saved_model(), out=tmp_path, objective="lm", data=text_file, **SMALL | {"steps": 9}, save_steps=2)
    assert hf_swa.load(tmp_path / ".hf-swa/training/checkpoint-2")(tokens(1, 30).cpu()).logits.isfinite().all()
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_processes_equal_one(kind, saved_model, text_file, tmp_path):
    options = {**SMALL, "steps": 4, "save_steps": 2, "batch_size": 2, "data": text_file, "device": "cpu"}
    options |= {"full": 0.25, "calibration_steps": 2}
    hf_swa.train(saved_model(), out=tmp_path / "one", **options)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", f"--main_process_port={port}"]
    launch += [f"--config_file={recipes.FOLDER / 'accelerate' / kind}.yaml"]
    launch += ["-m", "tests.fsdp_on_cpu" if kind == "fsdp" else "hf_swa"]
    arguments = ["train", str(saved_model()), "--gradient-checkpointing", *flags(**options, out=tmp_path / "two")]
    subprocess.run(launch + arguments, check=True, timeout=300, env={**os.environ, "OMP_NUM_THREADS": "1"})
    close(adapter(tmp_path / "two"), adapter(tmp_path / "one"), 1e-5)
    close(*(hf_swa.load(tmp_path / name).state_dict() for name in ("one", "two")), 1e-5)


def test_trls_sft_trainer_trains_the_windowed_model(saved_model, tmp_path):
    model = hf_swa.patch(AutoModelForCausalLM.from_pretrained(saved_model()), window=8)
    tokenizer, text = AutoTokenizer.from_pretrained(saved_model()), "the sun is over a wide river today, and so on"
    ids = tokenizer(text + "</s>", return_tensors="pt").input_ids
    before = model(ids, labels=ids).loss.item()
    config = SFTConfig(
        tmp_path,
        max_steps=10,
        learning_rate=1e-2,
        logging_steps=1,
        packing=True,
        max_length=100,
        use_cpu=True,
        bf16=False,
    )
    data = Dataset.from_dict({"text": [text] * 8})
    trainer = SFTTrainer(
        model, config, train_dataset=data, processing_class=tokenizer, peft_config=LoraConfig(task_type="CAUSAL_LM")
    )
    trainer.train()
    history = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert history[0] == pytest.approx(before, abs=1e-3)  # packed documents each get their own window and sinks
    assert history[-1] < history[0] - 0.2
    trainer.save_model(tmp_path / "adapter")
    close(hf_swa.load(tmp_path / "adapter")(ids).logits, trainer.model.eval()(ids).logits)
