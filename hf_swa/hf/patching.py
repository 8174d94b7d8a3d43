"""`patch` and `unpatch`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from ..errors import InputError, UnsupportedError
from ..kernels.backends import check_backend
from ..models.exceptions import row_of
from ..models.inspection import model_spec
from ..models.parts import code_of, transformers_models
from ..models.spec import ModelSpec
from ..runtime.attachment import ATTRIBUTE, Attachment, attachment_of
from ..spec.pattern import DEFAULT_SINKS, Pattern, indices
from . import adapters, angles, auto, hooks, overrides, saving
from .config import with_pattern, without_pattern
from .forward import head_forward
from .media import text_forward
from .origin import origin_of

Model = TypeVar("Model", bound=nn.Module)


def make_pattern(
    spec: ModelSpec,
    window: Any,
    sinks: int | None = None,
    full_layers: Iterable[int] | None = None,
    full_heads: Mapping[int, Iterable[int]] | None = None,
    kv_dtype: str | None = None,
) -> Pattern:
    """The pattern that `patch`'s arguments describe for this model."""
    heads: Any = {} if full_heads is None else full_heads
    pattern = Pattern(window, DEFAULT_SINKS if sinks is None else sinks, heads)
    layers = indices("full_layers", () if full_layers is None else full_layers)
    counts = dict(enumerate(spec.kv_heads))
    whole = {layer: (*range(counts.get(layer, 1)), *pattern.full_heads.get(layer, ())) for layer in layers}
    pattern = Pattern(pattern.window, pattern.sinks, {**pattern.full_heads, **whole}, kv_dtype)
    spec.resolve(pattern)
    return pattern


def patch(
    model: Model,
    pattern: Pattern | None = None,
    *,
    window: int | None = None,
    sinks: int | None = None,
    full_layers: Iterable[int] | None = None,
    full_heads: Mapping[int, Iterable[int]] | None = None,
    kv_dtype: str | None = None,
) -> Model:
    """Give `model` sliding-window attention, in place, and return it. An earlier pattern is replaced.

    Args:
        model: A Transformers model, with or without a head or a PEFT wrapper.
        pattern: A ready `Pattern`, instead of the other arguments.
        window: How many tokens a windowed head sees, the current one included. In an encoder, half of
            this on each side.
        sinks: How many tokens at the start of a document it sees as well. Default 4.
        full_layers: Layers that keep full attention.
        full_heads: For each layer, the KV heads that keep full attention.
        kv_dtype: "fp8", "int8" or "int4": what the full heads' keys and values are rounded to as they are written.
    """
    models = transformers_models(model)
    top, base = models[0], models[-1]
    config, spec = top.config, model_spec(top)
    if pattern is None:
        if window is None:
            raise InputError("patch needs a window, as in patch(model, window=4096), or a Pattern")
        pattern = make_pattern(spec, window, sinks, full_layers, full_heads, kv_dtype)
    elif not isinstance(pattern, Pattern):
        raise InputError(f"pattern must be an hf_swa.Pattern, got {pattern!r}; give a window as window=...")
    elif any(value is not None for value in (window, sinks, full_layers, full_heads, kv_dtype)):
        raise InputError("pass either a Pattern or window, sinks, full_layers, full_heads and kv_dtype, not both")
    spec.resolve(pattern)
    _check_structure(base, spec)
    if pattern.window // (1 + spec.is_encoder) >= (context := spec.context):
        warnings.warn(
            f"the window of {pattern.window} tokens {'exceeds' if pattern.window > context else 'equals'} the model's "
            f"context of {context}, so it changes nothing within that context",
            stacklevel=2,
        )
    elif all(map(pattern.leaves_alone, spec.native_windows)):
        warnings.warn(f"every layer already has a window of at most {pattern.window}, so nothing changes", stacklevel=2)

    previous = attachment_of(base)
    origin, backend = (previous.origin, previous.backend) if previous else (origin_of(top), "auto")
    _set_config(models, model, with_pattern(config, pattern, origin, top.is_remote_code()))
    auto.register(top.config.__class__, patch)
    vars(base)[ATTRIBUTE] = attachment = Attachment(pattern, spec, origin, backend)
    angles.install(base, attachment)
    _wrap_methods(model, models, spec)
    _mark_adapters(model, top)
    return model


def unpatch(model: Model) -> Model:
    """Restore the model's own attention, in place, and return it. An unpatched model is left as it is."""
    if get_pattern(model):
        models = transformers_models(model)
        base = models[-1]
        angles.remove(base, vars(base).pop(ATTRIBUTE))
        _set_config(models, model, without_pattern(base.config))
        for each in models:
            overrides.remove_all(each)
        _mark_adapters(model, models[0])
    return model


def get_pattern(model: nn.Module) -> Pattern | None:
    """The pattern of a patched model, or None."""
    attachment = attachment_of(transformers_models(model)[-1])
    return attachment.pattern if attachment else None


def set_backend(model: Model, name: str) -> Model:
    """Choose the kernels of a patched model. Every back end computes the same function."""
    attachment = attachment_of(transformers_models(model)[-1])
    if attachment is None:
        raise InputError("set_backend needs a patched model; call hf_swa.patch first")
    check_backend(name)
    attachment.backend = name
    return model


def _wrap_methods(whole: nn.Module, models: list[Any], spec: ModelSpec) -> None:
    top, base = models[0], models[-1]
    overrides.install(base, "forward", text_forward)
    for each in models:
        overrides.install(each, "set_attn_implementation", hooks.refuse_attention_change)
        overrides.install(each, "state_dict", adapters.state_dict)
        overrides.install(each, "save_pretrained", saving.save_pretrained)
        overrides.install(each, "push_to_hub", saving.push_to_hub)
        overrides.install(each, "_replicate_for_data_parallel", overrides.replicate)
    if top is not base:
        overrides.install(top, "forward", head_forward)
    if top is not base and hasattr(type(top), "generate"):
        overrides.install(top, "generate", hooks.generate)
        overrides.install(top, "_prepare_cache_for_generation", hooks.prepare_cache)
        overrides.install(top, "_get_candidate_generator", hooks.candidate_generator)
        overrides.install(top, "_update_model_kwargs_for_generation", hooks.between_steps)
        overrides.install(top, "create_masks_for_generate", hooks.prompt_mask)
        if row_of(top.config).drops_cache or spec.rope_switch:
            overrides.install(top, "prepare_inputs_for_generation", hooks.keep_cache)
            for module in whole.modules():
                if "base_model_prepare_inputs_for_generation" in vars(module):  # PEFT's own reference to it
                    vars(module)["base_model_prepare_inputs_for_generation"] = top.prepare_inputs_for_generation
        for name in ("generate_batch", "init_continuous_batching"):
            overrides.install(top, name, hooks.refuse_continuous_batching)


def _mark_adapters(whole: nn.Module, top: Any) -> None:
    for module in whole.modules():
        if configs := adapters.configs_of(module):
            adapters.mark(configs, top)


def _check_structure(base: Any, spec: ModelSpec) -> None:
    """The spec describes the model that the config builds. This one may have been altered since."""
    expected = [index for index, layer in enumerate(spec.layers) if layer.attends]
    modules = spec.decoder_of(base).modules()
    found = [module.layer_idx for module in modules if code_of(module) in spec.attention_code]
    if spec.attention_code and found != expected:
        raise UnsupportedError(
            f"the patch would not take effect: found {len(found)} of the attention layers that {type(base).__name__} "
            f"builds, expected {len(expected)} numbered in order"
        )


def _set_config(models: list[Any], whole: nn.Module, new: Any) -> None:
    for old in [each.config for each in models]:  # two, if the base was patched by itself
        _replace_config(whole, old, new)


def _replace_config(model: nn.Module, old: Any, new: Any) -> None:
    for module in model.modules():
        if vars(module).get("config") is old:
            vars(module)["config"] = new
    for name in old.sub_configs:
        if (part := getattr(old, name, None)) is not None:
            _replace_config(model, part, getattr(new, name))
