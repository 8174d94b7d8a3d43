"""The memory that commands take: one copy of the weights, the estimate against real peaks, and what fits a card."""

import functools
import gc
import re
import weakref

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hf_swa
from hf_swa.adapt import activations, calibration, objectives, trainer
from hf_swa.adapt.lora import add_adapter, merge
from hf_swa.commands import cli
from hf_swa.commands.eval_spec import EvalSpec
from hf_swa.commands.job import Job
from hf_swa.commands.train import TrainSpec
from hf_swa.data.haystack import Question
from hf_swa.data.sampling import sample_documents
from hf_swa.evaluation import perplexity, scoring
from hf_swa.evaluation.cost import cost
from hf_swa.evaluation.reading import Reader
from hf_swa.hub.source import ModelSource
from hf_swa.planning import machine
from hf_swa.planning.footprint import Footprint, kv_shape
from hf_swa.planning.pieces import MODES
from hf_swa.runtime.prefill import chunk_tokens
from hf_swa.spec.budget import Budget

from ..commands.test_commands import QUICK, run, untimed, without_pictures  # noqa: F401
from ..peaks import Hollow, Peak
from ..tiny import DEVICE, HYBRID, close, tiny, tiny_tokenizer, tokens

TOKENIZER = tiny_tokenizer()
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
CARD = "21.5GiB"  # what an L4, the smallest of the 24 GB cards, has free


@pytest.fixture
def loads(monkeypatch):
    """For each load: whether it was in 4 bits, and how many earlier weights were still alive."""
    pytest.importorskip("bitsandbytes")  # first, as pytest keeps the frames behind what it logs on import
    found, weights, original = [], [], ModelSource.load

    def load(source, device, dtype, in_4bit=False):
        found.append((in_4bit, sum(weight() is not None for weight in weights)))
        model = original(source, device, dtype, in_4bit)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(ModelSource, "load", load)
    gc.disable()
    yield found
    gc.enable()
    assert not any(weight() is not None for weight in weights)


@pytest.mark.usefixtures("without_pictures")
def test_one_copy_of_the_weights_is_alive_at_a_time(loads, saved_model, tmp_path):
    from ..commands.test_eval_command import write_task

    write_task(tmp_path, "mine", "is the sun over a wide river")
    hf_swa.convert(saved_model(), out=tmp_path / "out", tasks="mine", include_path=tmp_path, **QUICK)
    assert len(loads) == 12 and set(loads) == {(False, 0)}


def test_qlora_evaluates_on_the_quantized_weights_and_says_so(loads, saved_model, text_file, tmp_path, capsys):
    assert run("convert", saved_model(), out=tmp_path, data=text_file, load_in_4bit=True, **QUICK) == 0
    assert [load for load in loads if load != (True, 0)] == [(False, 0)]  # the merge
    assert "4-bit" in capsys.readouterr().err and "4-bit" in (tmp_path / "report.html").read_text()


def step(model, length):
    ids, positions = tokens(1, length), torch.arange(length, device=DEVICE)[None]
    objectives.self_distillation(
        model.lm_head, model, None, ids, positions, positions % 4 == 0, positions > length - 30
    )["loss"].backward()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text"])
def test_every_mode_gives_the_same_gradients_and_comes_off(family, monkeypatch):
    monkeypatch.setattr(activations, "MLP_TOKENS", 16)
    model, found = hf_swa.patch(tiny(family, initializer_range=0.1), window=4, full_layers=[2]), []
    add_adapter(model, 4, None)
    for mode in MODES:
        with activations.activations(model, mode):
            step(model, 50)
        found.append([weight.grad for weight in model.parameters() if weight.requires_grad])
        model.zero_grad()
    close(found[1:], found[:1] * 2, 1e-5)
    assert not any("forward" in vars(module) for module in model.modules() if "MLP" in type(module).__name__)


def sized(family, dtype):
    """With a real model's proportions."""
    shape = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 16, "num_key_value_heads": 2}
    shape = {"n_embd": 128} if family == "gpt2" else shape
    if "moe" in family:
        shape |= {"moe_intermediate_size": 128}
    model = tiny(family, vocab_size=2000, initializer_range=0.02, **shape).to(dtype)
    return model, Footprint(model.config, dtype)


def assert_holds(estimate, work):
    with Peak() as peak:
        work()
    assert peak.bytes <= estimate <= 3 * peak.bytes


def ask(reader, ids):
    """Questions that branch early and late, so that forks of the cache are alive together."""
    prompts = [ids[:cut] + [1] + ids[cut + 1 : -9] + [end] for cut in (100, len(ids) - 100) for end in (3, 4)]
    questions = [Question._make([None, prompt, [5, 6], *[None] * (len(Question._fields) - 3)]) for prompt in prompts]
    for _, read in scoring._answer_readers(reader, questions):
        read([5, 6])
        del read


def calibrate(model, window, mode):
    spec = hf_swa.model_spec(model)
    budget = Budget(kv_shape(spec, model.config), hf_swa.Pattern(window), "head", 0.25, None, None)
    focus = calibration.choose_focus(spec, budget.start)
    calibration.score_heads(model, spec, TOKENIZER, budget, focus, np.arange(5, 200), 1, 0, mode)


SHAPES = [("llama", torch.bfloat16), ("gpt2", torch.float32), ("qwen3_moe", torch.float32)]


@pytest.mark.parametrize(("family", "dtype"), SHAPES)
def test_the_estimate_holds_for_training_and_calibration(family, dtype, monkeypatch):
    for module in (activations, hf_swa.planning.footprint):
        monkeypatch.setattr(module, "MLP_TOKENS", 128)
    model, footprint = sized(family, dtype)
    assert footprint.weights == sum(weight.nbytes for weight in model.parameters())
    for mode in MODES[:2]:
        assert_holds(footprint.calibration(512, mode), functools.partial(calibrate, model, 128, mode))
    add_adapter(hf_swa.patch(model, window=256, full_heads={0: [0], 2: [1]}), 16, None)
    for mode in MODES:
        on_host = footprint.layer_inputs(1024) * (mode == "offload" and DEVICE == "cpu")
        with activations.activations(model, mode):
            assert_holds(footprint.training(1024, mode, 16, None) + on_host, lambda: step(model, 1024))
    hf_swa.patch(model, window=256, full_layers=[0, 1], full_heads={2: [1]}, kv_dtype="int4")
    assert_holds(footprint.training(1024, "keep", 16, None), lambda: step(model, 1024))


@pytest.mark.parametrize(("family", "dtype"), [*SHAPES, ("gemma2", torch.float32)])
def test_the_estimate_holds_for_sampling_and_evaluation(family, dtype, no_grad, monkeypatch):
    monkeypatch.setattr("hf_swa.data.sampling.NOISE", 64)
    model, footprint = sized(family, dtype)
    model.set_attn_implementation("eager" if footprint.is_eager else "sdpa")
    assert_holds(footprint.sampling(8, 100), lambda: sample_documents(model, TOKENIZER, 8, 100, 0, 8))
    ids, reader = tokens(1024).tolist(), Reader(model)
    assert_holds(footprint.grid(1024), lambda: (ask(reader, ids), cost(reader, ids)))
    assert_holds(footprint.stream(1024, chunk_tokens(DEVICE)), lambda: list(perplexity.losses(reader, ids)))


@pytest.mark.skipif(DEVICE != "cpu", reason="only the host leaves untouched memory unallocated")
def test_the_estimate_holds_for_the_layers_of_llama_3_8b(monkeypatch):
    monkeypatch.setattr(perplexity, "chunk_tokens", lambda _: chunk_tokens("cuda"))
    config = AutoConfig.for_model("llama", max_position_embeddings=16384, **LLAMA_8B | {"num_hidden_layers": 4})
    footprint, ids = Footprint(config, torch.bfloat16), list(range(8192))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).eval()
    model.to_empty(device="cpu").model.rotary_emb = type(model.model.rotary_emb)(config)
    with Hollow():
        assert_holds(footprint.grid(8192), lambda: ask(Reader(model), ids))
        assert_holds(footprint.stream(8192, chunk_tokens("cuda")), lambda: list(perplexity.losses(Reader(model), ids)))
        assert_holds(footprint.calibration(2048, "recompute"), lambda: calibrate(model, 4096, "recompute"))
    add_adapter(hf_swa.patch(model, window=4096, full_heads=dict.fromkeys(range(4), (0, 1))), 16, None)
    for mode in MODES:
        on_host = footprint.layer_inputs(8192) * (mode == "offload")
        with Hollow(), activations.activations(model, mode):
            assert_holds(footprint.training(8192, mode, 16, None) + on_host, lambda: step(model, 8192))


def test_the_estimate_holds_for_merging_and_for_4_bit_weights(tmp_path):
    model, _ = sized("llama", torch.bfloat16)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    packed = ModelSource(tmp_path).load(torch.device(DEVICE), torch.bfloat16, in_4bit=True)
    real = sum(tensor.nbytes for tensor in packed.state_dict().values())
    assert Footprint(model.config, torch.bfloat16, in_4bit=True).weights == pytest.approx(real, rel=0.01)
    add_adapter(packed, 16, None).save_pretrained(tmp_path / "adapter")
    estimate = Footprint(model.config, torch.bfloat16).merging(16, None)
    assert_holds(estimate, lambda: merge(add_adapter(model, 16, None), tmp_path / "adapter"))


def test_the_estimate_holds_for_lm_eval(tmp_path):
    from hf_swa.evaluation.harness import Harness

    from ..commands.test_eval_command import write_task

    write_task(tmp_path, "long", "is the sun over a wide river today " * 60, doc_to_text="{{q}}{{a}}")
    (model, footprint), harness = sized("llama", torch.float32), Harness(["long"], TOKENIZER, str(tmp_path), {})
    assert_holds(footprint.harness(2, 512), lambda: harness.run("long", model, 512, 2, 0))


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """What `convert` would choose on a GPU for a model of Llama 3 8B's shape, of which there is only the config."""
    monkeypatch.setattr(machine, "speed", lambda *_: machine.Speed(1e14, 1e12))
    monkeypatch.setattr(machine, "free_memory", lambda _: 2**35)
    monkeypatch.setattr(machine, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(machine, "current", lambda _: torch.no_grad())
    monkeypatch.setattr(machine, "describe", str)
    monkeypatch.setattr(Job, "_check_disk", lambda *_: None)

    def choose(context, flags):
        AutoConfig.for_model("llama", max_position_embeddings=context, **LLAMA_8B).save_pretrained(tmp_path / "8b")
        TOKENIZER.save_pretrained(tmp_path / "8b")
        given = vars(cli.build_parser().parse_args(["convert", "8b", "--out=", "--window=4096", *flags.split()]))
        options = {name: value for name, value in given.items() if name not in ("command", "model", "out", "recipe")}
        job = Job("convert", tmp_path / "out", tmp_path / "8b", options)
        job.device = torch.device("cuda")
        with job.running(TrainSpec(job), EvalSpec(job, job.source)):
            return job.memory

    return choose


def test_llama_3_8b_fits_a_24_gb_card_and_uses_a_larger_one(plan):
    small, large = (plan(8192, f"--max-memory {room} --effort max") for room in (CARD, "139GiB"))
    assert small.peak < 21.5 * 2**30 and {small.calibration, small.training} <= {"recompute", "offload"}
    assert (large.calibration, large.training, large.sampling_batch) == ("keep", "keep", 256)
    assert 16 <= small.sampling_batch < 64


@pytest.mark.parametrize(
    ("context", "flags", "advice"),
    [
        (131072, f"--max-memory {CARD}", "--lengths 8192"),
        (8192, f"--max-memory {CARD} --no-gradient-checkpointing", "--gradient-checkpointing"),
        (8192, f"--max-memory {CARD} --dtype float32", "--dtype bfloat16"),
        (8192, "--max-memory 15GiB", "--load-in-4bit"),
    ],
)
def test_a_job_that_does_not_fit_is_refused_with_flags_that_do(context, flags, advice, plan, tmp_path):
    with pytest.raises(hf_swa.InputError, match=rf"needs about [\d.]+ GiB on cuda.*fit with `{advice}") as refusal:
        plan(context, flags)
    assert not (tmp_path / "out").exists()
    for more, figure in re.findall(r"`(.+?)` \(([\d.]+) GiB", str(refusal.value)):
        assert plan(context, f"{flags} {more}").peak / 2**30 == pytest.approx(float(figure), abs=0.05)


@pytest.mark.usefixtures("without_pictures")
def test_less_memory_changes_the_choices_and_not_the_result(saved_model, tmp_path, monkeypatch):
    from hf_swa.planning.fitting import MemoryPlan, MemoryPlanner

    roomy = hf_swa.convert(saved_model(), out=tmp_path / "roomy", **QUICK)
    monkeypatch.setattr(MemoryPlanner, "fit", lambda _: MemoryPlan(6, "recompute", "offload", {}))
    assert untimed(hf_swa.convert(saved_model(), out=tmp_path / "tight", **QUICK)) == untimed(roomy)


def test_a_container_limits_the_hosts_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert machine.free_memory(machine.HOST) > 2**20
    limit.write_text("1048576\n")
    assert machine.free_memory(machine.HOST) < 2**20


def test_the_trainer_stays_on_the_models_gpu(tmp_path, monkeypatch):
    touched, second = [], torch.device("cuda:1")
    model = add_adapter(hf_swa.patch(tiny(), window=4, **HYBRID), 4, None)
    monkeypatch.setattr(type(model), "to", lambda model, device: touched.append(torch.device(device)) or model)
    for name, value in {"is_available": True, "device_count": 2, "get_device_name": "H100"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    schedule = trainer.Schedule("lm", 1, 1, 1, 1e-3, 4, None, "keep", 1, 0)
    made = trainer.make_trainer(model, [{}], schedule, tmp_path, second)
    try:
        assert made._wrap_model(model) is model  # no DataParallel
        made.accelerator.prepare_model(model)
        assert made.args.device == made.accelerator.device == made.get_train_dataloader().device == second
        assert set(touched) == {second}
    finally:
        made.accelerator.state._reset_state(reset_partial_state=True)


def test_a_job_makes_its_device_the_current_one(saved_model, tmp_path, monkeypatch):
    job, current = Job("patch", tmp_path, saved_model(), {"window": 16, "max_memory": "1GiB"}), [0]
    job.device = torch.device("cuda:1")
    for name in ("exchangeDevice", "maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, f"_accelerator_{name}", lambda index: current.append(index) or current[-2])
    monkeypatch.setattr(machine, "speed", lambda *_: machine.Speed(1, 1))
    with job.running():
        assert current[-1] == 1
    assert current[-1] == 0
