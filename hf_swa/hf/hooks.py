"""The wrappers around `generate` and its neighbours."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from torch import Tensor
from transformers.generation import GenerationMixin, GenerationMode

from ..cache import WindowCache
from ..errors import UnsupportedError
from ..models.exceptions import row_of
from ..runtime import graph
from ..runtime.attachment import CACHE, attachment_of
from ..runtime.generation import Generation
from ..runtime.tokens import PromptPins, read_mask

_drafting: ContextVar[list[WindowCache]] = ContextVar("caches that this generate call has set recording")
_is_custom = ContextVar("whether this generate call runs the caller's own loop", default=False)
_REGULAR = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)


def generate(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Transformers turns recording on for drafts and never off, which would let a returned cache grow."""
    if (pins := kwargs.get("global_attention_mask")) is not None:
        given = [kwargs.get("attention_mask"), *args[:1], *map(kwargs.get, ("inputs_embeds", "input_ids", "inputs"))]
        batch, columns = next((each.shape[:2] for each in given if each is not None), (1, 1))
        kwargs["global_attention_mask"] = PromptPins(read_mask("global_attention_mask", pins, batch, 0, columns))
    caches: list[WindowCache] = []
    token, custom = _drafting.set(caches), _is_custom.set(kwargs.get("custom_generate") is not None)
    try:
        return original(*args, **kwargs)
    finally:
        _drafting.reset(token)
        _is_custom.reset(custom)
        for cache in caches:
            cache.stop_past_recording()


def prepare_cache(
    model: Any,
    original: Callable[..., Any],
    config: Any,
    model_kwargs: dict[str, Any],
    mode: GenerationMode,
    batch_size: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    attachment = attachment_of(model.base_model)
    assert attachment is not None
    if config.assistant_early_exit:
        raise UnsupportedError("a patched model does not support assistant_early_exit")
    if attachment.spec.is_recurrent and (config.is_assistant or mode == GenerationMode.ASSISTED_GENERATION):
        raise UnsupportedError("a patched model with linear-attention layers does not support assisted decoding")
    if config.cache_implementation == "hybrid":  # in Gemma's published generation configs; ours is such a cache
        config.cache_implementation = None
    if config.cache_implementation not in (None, "dynamic", "static"):
        raise UnsupportedError(
            f"a patched model has its own cache and cannot use cache_implementation={config.cache_implementation!r}"
        )
    is_regular = mode in _REGULAR and not (config.is_assistant or _is_custom.get())
    has_drafts = mode == GenerationMode.ASSISTED_GENERATION
    generation = Generation(config.prefill_chunk_size, bool(config.is_assistant), has_drafts, is_regular)
    config.prefill_chunk_size = None  # our own chunking also prunes, and works with inputs_embeds, drafts and caches
    original(config, model_kwargs, mode, batch_size, *args, **kwargs)
    model_kwargs["swa_generation"] = generation
    if model_kwargs.get(CACHE) is None:
        generation.is_regular = False
        return
    asked = getattr(model, "_previous_max_cache_length", 0) if config.cache_implementation == "static" else 0
    cache = WindowCache.adopt(model_kwargs[CACHE], attachment.stored, model.config.get_text_config(), asked)
    if cache.is_compileable and (has_drafts or config.is_assistant):
        raise UnsupportedError("a patched model does not support assisted decoding with a static cache")
    if cache.batch_size == batch_size and (copies := max(config.num_beams, config.num_return_sequences)) > 1:
        cache.batch_repeat_interleave(copies)
    if config.is_assistant:
        cache.activate_past_recording()
    elif cache.recording_from is None:
        _drafting.get([]).append(cache)
    is_plain = (
        is_regular and config.num_beams == 1 and not (config.output_hidden_states or attachment.spec.is_recurrent)
    )
    if attachment.backend == "triton" and is_plain and not cache.is_compileable and graph.can_capture(model.base_model):
        generation.replayer = graph.Replayer()


def between_steps(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The cache grows here, so a compiled `forward` needs no graphs for that."""
    model_kwargs = original(*args, **kwargs)
    if isinstance(cache := model_kwargs.get(CACHE), WindowCache) and "swa_generation" in model_kwargs:
        cache.reserve(cache.extent.tokens + 1)
        if cache.is_compileable and (attachment := attachment_of(model.base_model)):
            cache.share_stores(attachment.kinds)
    return model_kwargs


def prompt_mask(
    model: Any, original: Any, /, *, attention_mask: Tensor | None, is_first_iteration: bool, **_: Any
) -> Tensor | None:
    """Stands for the 4-D masks that `generate` makes for a static cache. A step needs none, so one graph serves."""
    return attention_mask if is_first_iteration or _is_custom.get() else None


def candidate_generator(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An assistant would be given this model's own arguments, and reject them."""
    ours = ("global_attention_mask", "swa_generation")
    kwargs["model_kwargs"] = {name: value for name, value in kwargs["model_kwargs"].items() if name not in ours}
    return original(*args, **kwargs)


def keep_cache(model: Any, original: Callable[..., Any], /, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Reads the text again when longrope's frequencies change, and only then.

    Phi-3's own method drops the cache by the number of columns, even without longrope, and may not resend the text.
    """
    if (attachment := attachment_of(model.base_model)) is None:
        return original(input_ids, *args, **kwargs)
    cache, switch, positions = kwargs.get(CACHE), attachment.spec.rope_switch, kwargs.get("position_ids")
    if switch is not None and isinstance(cache, WindowCache) and not cache.is_past_switch:
        highest = cache.read_extent().tokens if positions is None else int(positions.max())
        generation = kwargs.get("swa_generation")
        may_begin_again = generation is not None and generation.is_regular and not cache.is_compileable
        if generation and may_begin_again and highest >= switch and 0 < cache.get_seq_length() < input_ids.shape[1]:
            cache.reset()
            generation.has_begun, kwargs["next_sequence_length"] = False, None
    if row_of(model.config).drops_cache:
        return GenerationMixin.prepare_inputs_for_generation(model, input_ids, *args, **kwargs)
    return original(input_ids, *args, **kwargs)


def refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("a patched model does not support generate_batch (continuous batching); use generate")


def refuse_attention_change(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("set_attn_implementation would drop the pattern; call hf_swa.unpatch(model) first")
