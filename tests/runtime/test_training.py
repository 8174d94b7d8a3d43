"""Gradients, and a patched model under PEFT and a user's Trainer."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorWithFlattening, DynamicCache, Trainer, TrainingArguments

import hf_swa

from ..reference import Reference
from ..tiny import DEVICE, HYBRID, close, pair, tiny, tokens


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return flat / flat.abs().max()


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_gradients_of_a_packed_and_padded_batch_equal_reference(family, checkpointing, backend):
    model, reference = pair(family, **HYBRID)
    hf_swa.set_backend(model, backend).train()
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
    ids = tokens(3, 50)
    mask = torch.ones_like(ids)
    mask[1, :20] = mask[2, 12:] = 0  # padding longer than the window, left and right
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    positions[0, 9:] -= 9
    logits = model(ids, attention_mask=mask, position_ids=positions).logits
    model(tokens(1, 7))  # a call in between must not disturb recomputed layers
    assert logits.isfinite().all()
    expected = torch.cat([reference.logits(doc) for doc in (ids[0, :9], ids[0, 9:], ids[1, 20:], ids[2, :12])])
    close(gradients(model, logits[mask.bool()].square().mean()), gradients(reference.model, expected.square().mean()))


def test_gradients_flow_through_the_cache():
    model, reference = pair(**HYBRID)
    ids, cache = tokens(1, 30), DynamicCache()
    logits = [model(part, past_key_values=cache).logits for part in ids.split([12, 1, 1, 16], 1)]
    expected = reference.logits(ids[0])[14:]
    close(gradients(model, logits[-1].square().mean()), gradients(reference.model, expected.square().mean()))


def test_attention_dropout_acts_in_training_only_and_agrees_under_checkpointing():
    model, reference = pair(config={"attention_dropout": 0.3})
    ids = tokens(1, 40)
    close(model(ids).logits[0], reference.logits(ids[0]))
    results = []
    for seed, checkpointing in ((0, False), (1, False), (0, True)):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(seed)
        results.append(gradients(model, model.train()(ids, labels=ids).loss))
    close(results[0], results[2], 1e-5)
    assert (results[0] - results[1]).abs().max() > 0.1


@pytest.mark.parametrize("patch_first", [True, False])
def test_peft_wrapped(patch_first):
    model = hf_swa.patch(tiny(), window=4, sinks=2) if patch_first else tiny()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    if not patch_first:
        assert hf_swa.patch(model, window=4, sinks=2) is model
    reference = Reference(hf_swa.unpatch(copy.deepcopy(model)).merge_and_unload(), 4, 2)
    ids = tokens(1, 20)
    close(model(ids).logits[0], reference.logits(ids[0]))
    assert torch.equal(model.generate(ids, max_new_tokens=8)[0], reference.greedy(ids[0], 8))
    close(model.merge_and_unload()(ids).logits[0], reference.logits(ids[0]))


def test_a_users_trainer_learns_packed_batches_and_resumes(tmp_path):
    data = [{"input_ids": tokens(n, seed=n).tolist()} for n in (12, 20, 31, 17)]

    def run(resume):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=12,
            save_steps=6,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            use_cpu=DEVICE == "cpu",
            disable_tqdm=True,
        )
        model = hf_swa.patch(tiny(initializer_range=0.05), window=4)
        Trainer(model, arguments, DataCollatorWithFlattening(), data).train(resume)
        return model.eval()

    ids = tokens(20, seed=20)[None]
    trained = run(None)(ids, labels=ids)
    assert trained.loss < 3.5  # from ln(97) = 4.6
    close(hf_swa.load(tmp_path / "checkpoint-12").to(DEVICE)(ids).logits, trained.logits)
    close(run(str(tmp_path / "checkpoint-6"))(ids).logits, trained.logits)
