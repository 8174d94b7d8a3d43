"""The wrappers around `generate` and its neighbours."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from transformers.generation import GenerationMixin, GenerationMode

from ..attachment import CACHE, attachment_of
from ..cache import WindowCache
from ..errors import UnsupportedError
from ..tokens import PromptPins, read_mask
from . import graph

_drafting: ContextVar[list[WindowCache]] = ContextVar("caches that this generate call has set recording")


def generate(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Transformers turns recording on for drafts and never off, which would let a returned cache grow."""
    if (pins := kwargs.get("global_attention_mask")) is not None:
        given = [kwargs.get("attention_mask"), *args[:1], *map(kwargs.get, ("inputs_embeds", "input_ids", "inputs"))]
        batch, columns = next((each.shape[:2] for each in given if each is not None), (1, 1))
        kwargs["global_attention_mask"] = PromptPins(read_mask("global_attention_mask", pins, batch, 0, columns))
    caches: list[WindowCache] = []
    token = _drafting.set(caches)
    try:
        return original(*args, **kwargs)
    finally:
        _drafting.reset(token)
        for cache in caches:
            cache.expects_prompt = False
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
    if attachment.is_recurrent and (config.is_assistant or mode == GenerationMode.ASSISTED_GENERATION):
        raise UnsupportedError("a patched model with linear-attention layers does not support assisted decoding")
    if config.cache_implementation == "hybrid":  # in Gemma's published generation configs; ours is such a cache
        config.cache_implementation = None
    if config.cache_implementation not in (None, "dynamic"):
        raise UnsupportedError(
            f"a patched model has its own cache and cannot use cache_implementation={config.cache_implementation!r}"
        )
    # Our own chunking also prunes, and works with inputs_embeds, drafts and continued caches.
    if config.prefill_chunk_size:
        model_kwargs["swa_chunk"], config.prefill_chunk_size = config.prefill_chunk_size, None
    original(config, model_kwargs, mode, batch_size, *args, **kwargs)
    plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not config.is_assistant
    if (
        attachment.backend == "triton"
        and plain
        and not attachment.is_recurrent
        and not config.output_hidden_states
        and graph.can_capture(model.base_model)
    ):
        model_kwargs["swa_replayer"] = graph.Replayer()
    if model_kwargs.get(CACHE) is None:
        return
    cache = WindowCache.adopt(model_kwargs[CACHE], attachment.layers)
    if cache.batch_size == batch_size and (copies := max(config.num_beams, config.num_return_sequences)) > 1:
        cache.batch_repeat_interleave(copies)
    if config.is_assistant:
        cache.activate_past_recording()
        model_kwargs["swa_is_assistant"] = True
        return
    cache.expects_prompt = mode == GenerationMode.ASSISTED_GENERATION
    if cache.recording_from is None:
        _drafting.get([]).append(cache)


def candidate_generator(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An assistant would be given this model's own arguments, and reject them."""
    ours = ("global_attention_mask", "swa_chunk")
    kwargs["model_kwargs"] = {name: value for name, value in kwargs["model_kwargs"].items() if name not in ours}
    return original(*args, **kwargs)


def keep_cache(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Phi-3 drops its cache at its original length for the sake of longrope, even if it does not use that."""
    if attachment_of(model.base_model) is None:
        return original(*args, **kwargs)
    return GenerationMixin.prepare_inputs_for_generation(model, *args, **kwargs)


def refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("a patched model does not support generate_batch (continuous batching); use generate")


def refuse_attention_change(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("set_attn_implementation would drop the pattern; call hf_swa.unpatch(model) first")
