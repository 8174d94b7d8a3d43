"""Every causal architecture of the installed Transformers is refused by feature, or equals the reference."""

import copy
import re
from importlib.metadata import version

import pytest
import torch

import hf_swa
from eval import architectures, pages
from eval.miniatures import miniature
from hf_swa.models.inspection import model_spec

from ..stock_reference import reference_logits

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:every layer already")]
PAGE = (pages.DOCS / "models.md").read_text()
LISTED = {kind: found.split("`")[1::2] for kind, found in re.findall(r"(?m)^- \*\*(\w+)\*\* \(\d+\): (.*)", PAGE)}
IDS = torch.randint(3, 100, (2, 19), generator=torch.Generator().manual_seed(0))
PADDING = 7  # of the second row
# The first is wider than the native windows, and the second narrower.
PATTERNS = hf_swa.Pattern(10, 0), hf_swa.Pattern(4, 2, {0: [0], 3: [0]})


def difference(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def check_decoder(stock, folder):
    stock.set_attn_implementation("eager")
    model, plain = copy.deepcopy(stock), stock(IDS[:1], use_cache=False).logits[0]
    assert difference(reference_logits(stock, IDS[0], 99, 2), plain) < 1e-3
    mask = (torch.arange(IDS.shape[1]) >= torch.tensor([[0], [PADDING]])).long()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    for pattern, chunk in zip(PATTERNS, (None, 5), strict=True):
        hf_swa.patch(model, pattern)
        out = model.generate(IDS * mask, attention_mask=mask, prefill_chunk_size=chunk, do_sample=False, **options)
        for row, start in ((1, PADDING), (0, 0)):
            text = out.sequences[row, start:]
            expected = reference_logits(stock, text, pattern.window, pattern.sinks, pattern.full_heads)
            assert difference(torch.stack(out.logits, 1)[row], expected[-5:-1]) < 1e-3
        assert difference(model(text[None]).logits[0], expected) < 1e-3
    assert difference(expected[: len(plain)], plain) > 1e-2
    if (spec := model_spec(model)).head:
        assert difference(spec.logits_of(model)(model.base_model(text[None])[0][0]), expected) < 1e-3
    loaded = reloaded(model, folder)
    assert difference(loaded(text[None]).logits[0], expected) < 1e-3
    hf_swa.unpatch(model)
    assert torch.equal(model(IDS[:1], use_cache=False).logits[0], plain)


def check_encoder(stock, folder):
    index = torch.arange(IDS.shape[1])
    shown = ((index[:, None] - index).abs() <= 2) | (index[:, None] < 1) | (index < 1)
    expected = stock(IDS, attention_mask=torch.where(shown, 0.0, -1e30).expand(2, 1, -1, -1))[0]
    assert difference(expected, stock(IDS)[0]) > 1e-2
    model = hf_swa.patch(stock, window=4, sinks=1)
    for each in (model, reloaded(model, folder)):
        assert difference(each(IDS)[0], expected) < 1e-3


def reloaded(model, folder):
    model.save_pretrained(folder)
    with pytest.raises(Exception, match="import hf_swa"):
        type(model).from_pretrained(folder)
    loaded = hf_swa.load(folder)
    assert type(loaded) is type(model) and hf_swa.get_pattern(loaded) == hf_swa.get_pattern(model)
    weights = loaded.state_dict()
    assert [name for name, weight in model.state_dict().items() if not torch.equal(weight, weights[name])] == []
    return loaded


@pytest.mark.parametrize("name", architectures.names())
def test_an_architecture_is_refused_by_feature_or_equals_the_reference(name, tmp_path):
    is_listed, has_this_version = any(name in each for each in LISTED.values()), version("transformers") in PAGE
    if (config := architectures.config_of(name)) is None:
        pytest.skip("its defaults make no config")
    try:
        spec = model_spec(config)
    except hf_swa.UnsupportedError as error:
        assert f"this {config.model_type} model uses " in str(error)
        assert not (is_listed and has_this_version)
    else:
        assert is_listed or not has_this_version
        (check_encoder if spec.is_encoder else check_decoder)(miniature(name), tmp_path)


def test_the_architectures_that_people_deploy_are_among_at_least_90():
    named = {"gemma3", "gemma4", "gpt_oss", "olmo3", "glm4", "phi3", "cohere2", "qwen2_5_vl", "qwen3_vl", "qwen3_5"}
    assert len(LISTED["Causal"]) >= 90 and named <= {*LISTED["Causal"], *LISTED["Multimodal"]}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}}


LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]}


def longrope(original):
    settings = rope("longrope", **LONG, partial_rotary_factor=0.75, original_max_position_embeddings=original)
    return settings | {"original_max_position_embeddings": original}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3", longrope(64)),
        ("phi3", longrope(8)),
        ("llama", rope("yarn", original_max_position_embeddings=512)),
        ("deepseek_v3", {"rope_interleave": False}),
        ("gemma4_text", {"num_kv_shared_layers": 0, "attention_k_eq_v": False}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "layer_types": None}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("smollm3", {"no_rope_layers": [0, 0, 0, 0]}),
    ],
)
def test_other_settings_equal_the_reference(name, settings, tmp_path):
    check_decoder(miniature(name, **settings), tmp_path)


def test_longrope_switches_its_frequencies_while_it_generates():
    stock = miniature("phi3", **longrope(21))
    model = hf_swa.patch(copy.deepcopy(stock), window=4, sinks=2, full_heads={1: [0]})
    out = model.generate(IDS[:1], min_new_tokens=6, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    for step, logits in enumerate(out.logits):
        expected = reference_logits(stock, out.sequences[0, : IDS.shape[1] + step], 4, 2, {1: [0]})
        assert difference(logits[0], expected[-1]) < 1e-3
