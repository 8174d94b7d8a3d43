"""What inspection finds, what it refuses, and models that Transformers does not have."""

import copy
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import hf_swa
from eval.miniatures import miniature, miniature_config
from hf_swa import LayerSpec, ModelSpec, RotarySpec, model_spec
from hf_swa.models import exceptions

from ..stock_reference import reference_logits
from ..tiny import close, tiny, tokens

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(1, 20).cpu()


def test_the_layers_of_a_gemma_4():
    local, wide = (
        RotarySpec("rotary_emb", f"{kind}_attention_inv_freq", 0, width)
        for kind, width in (("sliding", 16), ("full", 32))
    )
    spec = model_spec(miniature_config("gemma4_text"))
    assert spec.layers[:2] == (LayerSpec(9, 4, 2, 16, 16, local), LayerSpec(None, 4, 1, 32, 32, wide))
    assert spec.sources == [None, None, None, None, 2, 3]
    assert spec == model_spec(miniature("gemma4_text")) == pickle.loads(pickle.dumps(spec))


def test_latent_attention_says_how_much_the_stock_cache_holds():
    model = miniature("deepseek_v3")
    layer, stock = model_spec(model).layers[0], model(IDS, use_cache=True).past_key_values.layers[0]
    width = layer.latent_width or layer.kv_heads * (layer.key_width + layer.value_width)
    assert stock.keys.numel() + stock.values.numel() == width * IDS.shape[1]


def test_a_layer_that_shares_keys_follows_the_layer_that_has_them():
    model = miniature("gemma4_text")
    with pytest.raises(hf_swa.InputError, match="keep layer 3 full"):
        hf_swa.patch(model, window=4, full_layers=[5])
    logits = hf_swa.patch(model, window=4, full_layers=[3, 5])(IDS).logits
    assert torch.equal(hf_swa.patch(model, window=4, full_layers=[3])(IDS).logits, logits)


@pytest.mark.parametrize(
    ("name", "windows", "layer"),
    [
        ("gpt_oss", {128, None}, LayerSpec(None, 64, 8, 64, 64, has_sink_logits=True)),
        ("gemma2", {4096, None}, LayerSpec(None, 8, 4, 256, 256, softcap=50.0)),
        ("qwen3_next", {0, None}, LayerSpec(None, 16, 2, 256, 256)),
    ],
)
def test_a_model_of_full_size_is_patched_without_weights(name, windows, layer):
    with torch.device("meta"), torch.autocast("cpu"):
        model, state = AutoModelForCausalLM.from_config(AutoConfig.for_model(name)), torch.get_rng_state()
        spec = model_spec(hf_swa.patch(model, window=64))
    assert set(spec.native_windows) == windows and vars(spec.layers[-1]) | {"rotary": None} == vars(layer)
    assert torch.equal(torch.get_rng_state(), state)


def changed(where, change):
    """A Llama that changes the arguments of one of its modules."""

    class Changed(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.get_submodule(where).register_forward_pre_hook(
                lambda _, args, kwargs: change(args, kwargs), with_kwargs=True
            )

    return Changed(tiny().config)


def with_argument(name, change):
    return changed("layers.1.self_attn", lambda args, kwargs: (args, kwargs | {name: change(kwargs.get(name))}))


@pytest.mark.parametrize(
    ("make", "feature"),
    [
        (lambda: changed("layers.1.mlp", lambda args, _: ((args[0].cumsum(1),), {})), "a state outside attention"),
        (lambda: with_argument("attention_mask", lambda mask: mask if mask is None else mask + 1), "mask of its own"),
        (lambda: with_argument("position_embeddings", lambda x: (x[0], x[1] * 0.9)), "plain rotation"),
        (lambda: with_argument("position_embeddings", lambda x: (x[0], -x[1])), "plain rotation"),
        (lambda: with_argument("position_bias", lambda _: torch.zeros(1)), "a position bias"),
        (lambda: with_argument("softcap", lambda _: 5.0), "scores of its own"),
        (lambda: with_argument("swa_plan", lambda _: None), "keyword arguments"),
        (lambda: miniature("llama4_text"), "chunked attention"),
        (lambda: miniature("paligemma"), "bidirectional attention"),
        (lambda: miniature("hunyuan_v1_dense"), "plain rotation"),
    ],
)
def test_what_only_behaviour_shows_is_refused_by_feature(make, feature):
    with pytest.raises(hf_swa.UnsupportedError, match=feature):
        hf_swa.patch(make(), window=4)


def test_a_subclass_with_its_own_arguments_and_forward_is_patched():
    class Scaled(LlamaForCausalLM):
        def __init__(self, config, scale):
            super().__init__(config)
            self.scale = scale

        def forward(self, ids):
            return super().forward(ids).logits * self.scale

    stock = tiny().cpu()
    model = Scaled(stock.config, 2)
    model.load_state_dict(stock.state_dict())
    close(hf_swa.patch(model, window=4)(IDS)[0], 2 * reference_logits(stock, IDS[0], 4, 4))


@pytest.mark.parametrize("name", ["gemma4_text", "mixtral"])
def test_the_callers_mode_and_choice_of_outputs_do_not_reach_the_twin(name):
    outputs = {"output_router_logits": True, "output_hidden_states": True, "return_dict": False, "dtype": "bfloat16"}
    with torch.inference_mode():
        assert model_spec(miniature_config(name, **outputs)) == model_spec(miniature_config(name))


def test_an_exception_can_be_registered_from_outside(monkeypatch):
    monkeypatch.setattr(exceptions, "_ROWS", {})
    model = tiny().cpu()
    hf_swa.register_model("llama", refused="a secret gate")
    with pytest.raises(hf_swa.UnsupportedError, match="llama model uses a secret gate"):
        hf_swa.patch(model, window=4)
    hf_swa.register_model("llama", lora_targets=["up_proj"])
    assert model_spec(model).lora_targets == ("up_proj",)
    layer = LayerSpec(None, 8, 4, 8, 8, RotarySpec("rotary_emb", "inv_freq", 0, 8))
    hf_swa.register_model("llama", describe=lambda config: ModelSpec((layer,) * config.num_hidden_layers, 2048))
    expected = reference_logits(model, IDS[0], 4, 2)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", None.__eq__)  # inspection would now refuse it
    close(hf_swa.patch(model, window=4, sinks=2)(IDS).logits[0], expected)


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, eager_attention_forward


class GatedConfig(LlamaConfig):
    model_type = "gated"


class GatedAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        output, weights = super().forward(hidden_states, **kwargs)
        return output * hidden_states.sigmoid(), weights


class GatedForCausalLM(LlamaForCausalLM):
    config_class = GatedConfig

    def __init__(self, config):
        super().__init__(config)
        for number, layer in enumerate(self.model.layers):
            layer.self_attn = GatedAttention(config, number)
"""


@pytest.mark.parametrize("has_own_config", [True, False])
def test_remote_code_is_patched_saved_and_loaded_only_when_trusted(has_own_config, tmp_path):
    model = tiny()
    model.config.auto_map = {"AutoModelForCausalLM": "gated.GatedForCausalLM"}
    model.config.auto_map |= {"AutoConfig": "gated.GatedConfig"} if has_own_config else {}
    model.save_pretrained(tmp_path / "source")
    code = CODE if has_own_config else CODE.replace("config_class = GatedConfig", "")
    (tmp_path / "source/gated.py").write_text(code)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source", trust_remote_code=True)
    expected = reference_logits(model, IDS[0], 4, 2)
    hf_swa.patch(model, window=4, sinks=2).save_pretrained(tmp_path / "patched")
    close(copy.deepcopy(model)(IDS).logits[0], expected)
    for load in (hf_swa.load, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(hf_swa.InputError, match="trust_remote_code=True"):
            load(tmp_path / "patched")
    hf_swa.load(tmp_path / "patched", trust_remote_code=True).save_pretrained(tmp_path / "again")
    close(hf_swa.load(tmp_path / "again", trust_remote_code=True, dtype=torch.float64)(IDS).logits[0].float(), expected)
    assert sorted(path.name for path in (tmp_path / "again").glob("*.py")) == ["configuration_hf_swa.py", "gated.py"]
