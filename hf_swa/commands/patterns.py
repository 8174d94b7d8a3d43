"""From the options to the patterns that they ask for."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..hf.config import saved_pattern
from ..hf.patching import make_pattern
from ..hub.source import ModelSource
from ..models.spec import ModelSpec
from ..planning.footprint import kv_shape
from ..spec.budget import Budget, read_limit
from ..spec.candidates import Space, windows_for
from ..spec.pattern import DEFAULT_SINKS, Pattern
from ..spec.rounding import read_kv_dtype
from ..spec.sizes import size
from .options import Options

_BUDGET = ("full", "kv_budget", "kv_length", "scores")
_SHAPE = ("window", "sinks", "full_layers", "kv_dtype")


def asks_for_pattern(options: Options, config: Any) -> bool:
    names = (*_BUDGET, *_SHAPE, "pattern")
    return saved_pattern(config) is not None or any(getattr(options, name) is not None for name in names)


def requested_pattern(
    options: Options, config: Any, spec: ModelSpec, calibrates: bool
) -> tuple[Pattern, Budget | None]:
    """The pattern before any calibration, and the budget that calibration is to fill."""
    budget, own = [name for name in _BUDGET if getattr(options, name) is not None], saved_pattern(config)
    flags = budget + [name for name in _SHAPE if getattr(options, name) is not None]
    if options.pattern is not None:
        if flags:
            raise InputError(f"a pattern already says what {' and '.join(flags)} would; give one or the other")
        pattern = options.pattern if isinstance(options.pattern, Pattern) else Pattern.read(options.pattern)
        spec.resolve(pattern)
        return pattern, None
    inherited = own.kv_dtype if own and options.kv_budget is None else None
    kv_dtype = read_kv_dtype(options.kv_dtype) if options.kv_dtype else inherited
    if own and flags in ([], ["kv_dtype"]):
        spec.resolve(pattern := replace(own, kv_dtype=kv_dtype))
        return pattern, None
    window = options.window or (own and own.window)
    if window is None:
        raise InputError("give a window, as in --window 4096, or a --pattern; `convert --keep` can choose one")
    if budget and options.full_layers is not None:
        raise InputError(f"give either {budget[0]}, for calibration to choose, or full_layers")
    sinks = own.sinks if own and options.sinks is None else options.sinks
    start = make_pattern(spec, window, sinks, options.full_layers, kv_dtype=kv_dtype)
    if options.full_layers is not None or not (calibrates or budget):
        return start, None
    limits = options.full, options.kv_budget, options.kv_length, options.kv_dtype
    fitted = Budget(kv_shape(spec, config), start, options.unit, *limits)
    return fitted.start, fitted


def search_space(options: Options, source: ModelSource) -> Space | None:
    """What `convert` may vary, if it is given a share to keep, or a budget and no window."""
    has_window = options.window or options.pattern or source.pattern
    if options.keep is None and (options.kv_budget is None or has_window):
        return None
    goal = "kv_budget" if options.keep is None else "keep"
    others = [name for name in ("full", "kv_budget", "full_layers", "pattern") if getattr(options, name) is not None]
    if other := next((name for name in others if name != goal), None):
        raise InputError(f"give either {goal}, for a search to choose the full heads, or {other}")
    if (length := options.kv_length) is None:
        raise InputError(f"{goal} needs the length that you will serve, as in --kv-length 32768")
    if length > source.context:
        raise InputError(
            f"kv_length must be within the model's context ({source.context}), since a search compares with the "
            f"original there; got {length}"
        )
    kv, sinks = kv_shape(source.spec, source.config), DEFAULT_SINKS if options.sinks is None else options.sinks
    limit = None if options.kv_budget is None else read_limit(options.kv_budget, kv.allocated(None, length))
    measured = min(max((n for n in options.lengths or () if n <= source.context), default=length), length)
    windows = [
        each for each in ([options.window] if options.window else windows_for(measured)) if each + sinks < measured
    ]
    if not windows:
        raise InputError(f"window + sinks must be under the {measured} tokens at which the search measures")
    space = Space(kv, length, windows, sinks, options.kv_dtype, options.unit, limit)
    if not (useful := list(filter(space.is_useful, windows))):
        least = space.candidate(Pattern(windows[-1], sinks)).bytes
        raise InputError(
            f"a window of {windows[-1]} with {sinks} sinks takes {size(least)} at {length:,} tokens by itself, and "
            f"the search may take {size(space.most)} of the original's {size(space.whole)}; give a smaller --window"
            + " or a larger --kv-budget"
            * bool(limit is not None)
        )
    return space._replace(windows=useful)


def check_saves(pattern: Pattern, source: ModelSource) -> None:
    """Latent attention caches less than whole keys and values, so a pattern may cost it memory at every length."""
    kv, context = kv_shape(source.spec, source.config), source.context
    before, after = kv.allocated(None, context), kv.allocated(pattern, context)
    if after > before and any(layer.latent_width for layer in kv.layers):
        raise InputError(
            f"this model uses latent attention, and the pattern would grow its cache from {size(before)} to "
            f"{size(after)} at {context:,} tokens; give a smaller --window and --full"
        )


class Variant(NamedTuple):
    """Weights, and the pattern to run them under."""

    name: str
    source: ModelSource
    pattern: Pattern | None


def read_variant(given: Any, source: ModelSource) -> Variant:
    """A window, a pattern or a pattern file for `source`; or a checkpoint."""
    if isinstance(given, Pattern):
        name, pattern = f"window {given.window}, {given.sinks} sinks, {given.num_full_heads} full", given
        name += f" in {given.kv_dtype}" if given.kv_dtype else ""
    elif str(given).isdecimal() and not Path(str(given)).exists():
        name, pattern = f"window {given}", Pattern(int(given))
    elif str(given).lower().endswith(".json"):
        path = Path(given).absolute()
        name, pattern = path.parent.name if path.name == "pattern.json" else path.stem, Pattern.read(given)
    else:
        other = ModelSource(given)
        return Variant(other.name, other, other.pattern)
    source.spec.resolve(pattern)
    return Variant(name, source, pattern)
