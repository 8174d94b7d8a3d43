"""Making a `ModelSpec` by watching a model's twin, and refusing by feature what hf_swa cannot compute exactly."""

import contextlib
import dataclasses
import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.utils import logging

from ..errors import UnsupportedError
from .context import context_of
from .exceptions import row_of
from .heads import head_of, lora_targets
from .parts import auto_class, code_of, is_encoder, stock_classes, stock_config, transformers_models
from .positions import RotaryFinder
from .probe import PassThrough, Run, Seen, Unsupported, run, same
from .scores import check_scores, reach_of
from .spec import LayerSpec, ModelSpec
from .twin import build_twin, bypass_mixers

TOKENS = 5
_SPARSE = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}
_MEDIA = re.compile("pixel|image|video|audio|cross_attention").search
_found: dict[tuple[Any, str], ModelSpec] = {}


def model_spec(model: Any) -> ModelSpec:
    """Describe a Transformers model or config. No weight is read, so they may be absent, quantized or offloaded.

    Raises:
        UnsupportedError: If hf_swa cannot compute the model exactly. The message names the feature.
    """
    top = transformers_models(model)[0] if isinstance(model, nn.Module) else None
    config = stock_config(model if top is None else top.config)
    row = row_of(config)
    try:
        if row.refused:
            raise Unsupported(row.refused)
        spec = row.describe(config) if row.describe else _inspected(top, config)
    except Unsupported as feature:
        raise UnsupportedError(
            f"this {config.model_type} model uses {feature}, which hf_swa does not compute"
        ) from feature.__cause__
    return spec if row.lora_targets is None else dataclasses.replace(spec, lora_targets=row.lora_targets)


def find_spec(model: Any) -> ModelSpec | None:
    """None for a model that cannot be patched."""
    try:
        return model_spec(model)
    except UnsupportedError:
        return None


def _inspected(top: Any, config: Any) -> ModelSpec:
    _check_config(config)
    failures = []
    for kind in _classes(top, config):
        key = kind, repr(config.to_dict())
        try:
            if key not in _found:
                with _undisturbed():
                    _found[key] = _describe(build_twin(kind, config))
            return _found[key]
        except Unsupported:
            raise
        except Exception as error:
            failures.append(error)
    if not failures:
        raise Unsupported("a class that no Auto class builds")
    raise Unsupported(f"code that fails on a trial run ({failures[0]!r})") from failures[0]


def _classes(top: Any, config: Any) -> list[type]:
    """The twin's class. For a subclass with arguments of its own, the stock one that it extends stands in."""
    classes = stock_classes(type(config))
    stock = None if is_encoder(config) else classes.get(auto_class(config).__name__)
    if top is None:
        return list(filter(None, [stock or classes.get("AutoModel")]))
    chosen = top if top.can_generate() else transformers_models(top)[-1]
    own = next(kind for kind in type(chosen).__mro__ if not kind.__module__.startswith("torch."))  # as FSDP's is
    return [own, *(kind for kind in own.__mro__[1:] if kind in (stock, classes.get("AutoModel")))]


def _rope_settings(text: Any) -> list[dict[str, Any]]:
    rope = getattr(text, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict)]


def _check_config(config: Any) -> None:
    """What a few tokens would not show, or the config names better."""
    text = config.get_text_config()
    is_masked = type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    features = {
        "ALiBi": getattr(text, "alibi", False),
        "sparse attention chosen by an indexer": _SPARSE & set(getattr(text, "layer_types", None) or ()),
        "cross-attention": config.is_encoder_decoder or getattr(text, "add_cross_attention", False),
        "an encoder as a decoder (is_decoder=True)": is_masked and getattr(text, "is_decoder", False),
        "bidirectional attention (is_causal=False)": getattr(text, "is_causal", True) is False and not is_masked,
        "dynamic RoPE scaling, whose frequencies change with length": any(
            "dynamic" in each.get("rope_type", "") for each in _rope_settings(text)
        ),
    }
    if feature := next((feature for feature, is_used in features.items() if is_used), None):
        raise Unsupported(feature)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """The caller's settings do not reach the twin, and its messages and random numbers do not reach the caller."""
    level, dtype = logging.get_verbosity(), torch.get_default_dtype()
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, level)
        stack.callback(torch.set_default_dtype, dtype)
        logging.set_verbosity_error()
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def _describe(twin: Any) -> ModelSpec:
    base, text, context = twin.base_model, twin.config.get_text_config(), context_of(twin.config)
    special = {value for each in (text, twin.config) for name, value in vars(each).items() if _is_token(name, value)}
    ids = torch.tensor([[token for token in range(3, 64) if token not in special][:TOKENS]]) % text.vocab_size
    first, whole = _first_position(base, ids)
    path, decoder = _decoder(base, whole.calls)
    own = inspect.signature(decoder.forward).parameters
    media = tuple(name for name in inspect.signature(base.forward).parameters if name not in own or _MEDIA(name))
    windows = _windows(base, ids, whole, media)
    cache = PassThrough(twin.config)
    is_recurrent = _is_recurrent(cache)
    if is_recurrent:
        _check_pieces(base, ids, whole, cache)
        bypass_mixers(twin)
    switches = {x["original_max_position_embeddings"] for x in _rope_settings(text) if x.get("rope_type") == "longrope"}
    has_table, rotaries, apart = _positions(
        base, ids, first, context, None if is_recurrent or is_encoder(text) else cache
    )
    if has_table and is_recurrent:
        raise Unsupported("learned positions beside a recurrent state")
    if not is_recurrent:
        _check_apart(whole, apart, has_same_angles=not switches)
    return ModelSpec(
        _layers(text.num_hidden_layers, whole.calls, windows, rotaries, cache.widths),
        context,
        *lora_targets(twin, whole.calls, decoder),
        head=head_of(twin, ids[:, :1]),
        is_encoder=is_encoder(text),
        is_recurrent=is_recurrent,
        has_position_table=has_table,
        first_position=first,
        rope_switch=min(switches, default=None),
        decoder=path,
        media_inputs=media,
        attention_code=frozenset(code_of(call.module) for call in whole.calls),
    )


def _windows(base: Any, ids: Tensor, whole: Run, media: tuple[str, ...]) -> list[int | None]:
    """Each call's own window, once it is known to compute what we do."""
    reaches, both_ways = [reach_of(call) for call in whole.calls], is_encoder(base.config)
    if any(sees_ahead != both_ways for _, sees_ahead in reaches):
        raise Unsupported("causal attention in an encoder" if both_ways else "bidirectional attention")
    if types := {name: ids * 0 for name in media if name.endswith("token_type_ids")}:
        typed = run(base, ids, None, torch.ones_like(ids), **types)
        if [reach_of(call) for call in typed.calls] != reaches:  # a processor gives types to a plain text too
            raise Unsupported("bidirectional attention over the prompt")
    for call in {(type(call.module), call.q.shape, call.k.shape, *call.options): call for call in whole.calls}.values():
        check_scores(call)
    return [window for window, _ in reaches]


def _is_recurrent(cache: PassThrough) -> bool:
    kinds = {type(layer) for layer in cache.layers}
    if any(
        kind.__module__ != LinearAttentionCacheLayerMixin.__module__ or "Compressed" in kind.__name__ for kind in kinds
    ):
        raise Unsupported("a cache that holds more than keys, values and recurrent states")
    return any(issubclass(kind, LinearAttentionCacheLayerMixin) for kind in kinds)


def _positions(base: Any, ids: Tensor, first: int, context: int, cache: Any) -> tuple[bool, list[Any], Run]:
    """Whether positions are learned, how each call rotates, and the run: one token at many positions, then `ids`."""
    last = min(context, 2**22) - 1 - first
    spread = torch.tensor([0, 1, 2, 23, 509, last // 3, last]).clamp(max=last)
    finder = RotaryFinder(base, spread)
    if cache is not None:
        cache.length = last  # shows a model that counts its cache instead of reading position_ids
    rows = torch.cat([ids[0, :1].expand(len(spread)), ids[0]])[:, None]
    apart = run(base, rows, torch.cat([spread, torch.arange(TOKENS)])[:, None] + first, cache=cache)
    hidden = apart.hidden[: len(spread)]
    has_table = not same(hidden, hidden[:1].expand_as(hidden))
    if has_table and any(finder.outputs.values()) or is_encoder(base.config) and not has_table:
        raise Unsupported("positions that are neither learned nor a plain rotation of queries and keys")
    return has_table, [None if has_table else finder.of(call) for call in apart.calls], apart


def _layers(
    count: int, calls: list[Seen], windows: list[int | None], rotaries: list[Any], stored: dict[int, int]
) -> tuple[LayerSpec, ...]:
    numbers: list[Any] = [call.module.layer_idx for call in calls]
    layers, owners = [LayerSpec()] * max(count, numbers[-1] + 1), {}  # type: ignore[var-annotated]
    for number, (_, q, k, v, _, options), window, rotary in zip(numbers, calls, windows, rotaries, strict=True):
        cap, has_sink_logits = options.get("softcap") or None, options.get("s_aux") is not None
        layer = LayerSpec(window, q.shape[1], k.shape[1], k.shape[3], v.shape[3], rotary, cap, has_sink_logits)
        owner = owners.setdefault((k.data_ptr(), v.data_ptr(), layer), number)
        latent = stored[number] if 0 < stored.get(number, 0) < k.shape[1] * (k.shape[3] + v.shape[3]) else None
        layers[number] = dataclasses.replace(layer, source=None if owner == number else owner, latent_width=latent)
    return tuple(layers)


def _is_token(name: str, value: Any) -> bool:
    return "token_i" in name and isinstance(value, int)


def _first_position(base: Any, ids: Tensor) -> tuple[int, Run]:
    """Where the model starts to count, and its run on a whole text."""
    mask, count = torch.ones_like(ids), torch.arange(TOKENS)[None]
    whole = run(base, ids, None, mask)
    indices = [getattr(call.module, "layer_idx", None) for call in whole.calls]
    if not indices:
        raise Unsupported("no attention that goes through Transformers' attention interface")
    if None in indices or indices != sorted(set(indices)):  # type: ignore[type-var]
        raise Unsupported("layers that attend more than once, or have no number")
    if is_encoder(base.config) and not same(run(base, ids, count, mask).hidden, whole.hidden):
        return base.config.pad_token_id + 1, whole
    return 0, whole


def _decoder(base: Any, calls: list[Seen]) -> tuple[str, Any]:
    """The innermost model that holds all the attention."""
    attending = {call.module for call in calls}
    models = [(path, each) for path, each in base.named_modules() if isinstance(each, PreTrainedModel)]
    return [(path, each) for path, each in models if attending <= set(each.modules())][-1]


def _check_apart(whole: Run, apart: Run, has_same_angles: bool) -> None:
    """Each token, alone at its position, must give what it gave in the text."""
    if not same(apart.hidden[-TOKENS:].transpose(0, 1), whole.hidden):
        raise Unsupported("a state outside attention, or positions that ignore position_ids")
    for alone, within in zip(apart.calls, whole.calls, strict=True):
        pairs = list(zip(alone[1:4], within[1:4], strict=True))[0 if has_same_angles else 2 :]
        if not all(same(one[-TOKENS:].transpose(0, 2), other) for one, other in pairs):
            raise Unsupported("a state outside attention, or positions that ignore position_ids")


def _check_pieces(base: Any, ids: Tensor, whole: Run, cache: PassThrough) -> None:
    """A recurrent state must carry a text from call to call, with no help from the keys in the cache."""
    positions = torch.arange(TOKENS)[None]
    for piece in (slice(0, 2), slice(2, 3), slice(3, TOKENS)):
        part = run(base, ids[:, piece], positions[:, piece], cache=cache)
        keys = [(one.k, other.k[:, :, piece]) for one, other in zip(part.calls, whole.calls, strict=True)]
        if not all(same(*pair) for pair in [(part.hidden, whole.hidden[:, piece]), *keys]):
            raise Unsupported("a recurrent state that cannot go on from one call to the next")
