"""Exact, or stopped by name; never full attention in silence."""

import subprocess
import sys
import textwrap

import pytest
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

import hf_swa
from hf_swa import Pattern

from ..tiny import tiny
from .engines import assert_exact, engine, generate, load, prompts, save_adapter, stock_model


def renamed(config):
    config.architectures = ["Qwen3ForCausalLM"]
    return config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"kv_offloading_size": 1}, "offloading"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, "layer numbers"),
        ({"runner": "pooling"}, "pooling"),
        ({"hf_overrides": {"architectures": ["Qwen3ForCausalLM"]}}, "would ignore the hf_swa pattern"),
        ({"hf_overrides": renamed}, "would ignore the hf_swa pattern"),
    ],
)
def test_options(checkpoint, options, message):
    with pytest.raises(ValueError, match=message), engine(checkpoint("qwen3"), **options):
        pass


def test_a_second_cache_format(checkpoint):
    folder = checkpoint(pattern=Pattern(20, 3, {0: [0]}, "int4"))
    with pytest.raises(ValueError, match="its own, int4_per_token_head"), engine(folder, kv_cache_dtype="fp8"):
        pass


def test_another_family(tmp_path):
    hf_swa.patch(tiny("qwen3_next"), window=8).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not serve Qwen3NextForCausalLM"), engine(tmp_path):
        pass


def test_another_version_refuses_only_our_checkpoints(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(vllm, "__version__", "0.37.1")
    with pytest.raises(ValueError, match="in vLLM 0.36, and this is 0.37.1"):
        EngineArgs(str(checkpoint())).create_model_config()
    stock_model("llama").save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        assert_exact(generate(llm, prompts(40)), stock_model("llama"))


def test_trust_remote_code_and_overridden_frequencies(checkpoint):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 10000.0}
    with engine(checkpoint("qwen3"), trust_remote_code=True, hf_overrides={"rope_parameters": rope}) as llm:
        results = generate(llm, prompts(200))
    assert_exact(results, hf_swa.load(checkpoint("qwen3"), rope_parameters=rope))


def test_an_adapter_without_its_pattern(checkpoint, tmp_path):
    save_adapter(load(checkpoint()), tmp_path / "adapter")
    stock_model("llama").save_pretrained(tmp_path / "stock")
    with (
        engine(tmp_path / "stock", enable_lora=True) as llm,
        pytest.raises(ValueError, match="this model does not have"),
    ):
        llm.llm_engine.add_lora(LoRARequest("ours", 1, str(tmp_path / "adapter")))


def test_without_the_plugin_every_way_stops(checkpoint, tmp_path):
    save_adapter(load(checkpoint()), tmp_path)
    script = f"""
        import itertools, os
        os.environ["VLLM_PLUGINS"] = "built_cpu"
        from tests.vllm.engines import engine  # which imports hf_swa, so that the config can be read
        for impl, trust in itertools.product(["auto", "vllm", "transformers"], [False, True]):
            try:
                with engine({str(checkpoint("qwen3"))!r}, model_impl=impl, trust_remote_code=trust):
                    print("served")
            except ValueError as error:
                print("stopped", "hf_swa plugin" in str(error) or "AutoModelForCausalLM" in str(error))

        from vllm.config import LoRAConfig
        from vllm.lora.peft_helper import PEFTHelper
        try:
            PEFTHelper.from_local_dir({str(tmp_path)!r}, 512).validate_legal(LoRAConfig())
        except ValueError as error:
            print("stopped", "sliding-window adapter" in str(error))
    """
    output = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=True)
    assert [line for line in output.stdout.splitlines() if line.startswith(("served", "stopped"))] == [
        "stopped True"
    ] * 7
