"""Exports need no plugin: it leaves a config without a pattern as it is."""

import pytest

import hf_swa
from hf_swa.hub.export import FOLLOWED, FOLLOWED_BY_LAYER

from .engines import assert_exact, engine, generate, load, prompts

# Llama and Mistral are exported as Ministral.
MIXED = [(kind, [0, 3]) for kind in sorted(FOLLOWED_BY_LAYER - {"gemma2", "ministral"} | {"llama", "qwen3"})]
CASES = [*MIXED, ("gemma2", [0]), *((kind, []) for kind in sorted(FOLLOWED - FOLLOWED_BY_LAYER | {"mistral"}))]


def exported(checkpoint, folder, family, full_layers):
    pattern = hf_swa.Pattern(9, 0, {layer: range(4) for layer in full_layers})
    source = checkpoint(family, pattern)
    hf_swa.export(source, out=folder)
    return load(source)


@pytest.mark.parametrize(("family", "full_layers"), CASES)
def test_an_export_keeps_its_windows(checkpoint, tmp_path, family, full_layers):
    model = exported(checkpoint, tmp_path, family, full_layers)
    with engine(tmp_path) as llm:
        assert_exact(generate(llm, prompts(60)), model)


def test_vllms_own_qwen3_never_gets_mixed_layers(checkpoint, tmp_path):
    exported(checkpoint, tmp_path, "qwen3", [0, 3])
    with pytest.raises(ValueError, match="not supported"), engine(tmp_path, model_impl="vllm"):
        pass
