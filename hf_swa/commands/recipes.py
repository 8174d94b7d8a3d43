"""Recipes: YAML files whose keys are a command's options, and `model`."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..spec import formats
from .options import Options, names_for, refuse_unknown

MOST_BYTES, DEEPEST = 2**17, 32
_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # wheel or checkout
# A flag that sets the full heads one way replaces a recipe's other way.
_HEADS = ("full", "kv_budget", "keep", "full_layers")


class _Loader(yaml.SafeLoader):
    """No option is a date, so what looks like one stays text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def shipped() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def is_recipe(name: Any) -> bool:
    return str(name).lower().endswith((".yaml", ".yml")) or (str(name) in shipped() and not Path(name).exists())


def _size(text: bytes) -> float:
    """About its length with every alias written out, from the parser's events alone."""
    sizes: dict[str | None, float] = {}
    opened: list[tuple[str | None, float]] = []
    total = 0.0
    for event in yaml.parse(text):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor], total = math.inf, total + 1  # endless, if it is named within itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if len(opened) > DEEPEST:
            raise yaml.YAMLError(f"it is nested over {DEEPEST} deep")
        if total > MOST_BYTES:
            break
    return total


def read_recipe(name: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(name)
    if not path.is_file():
        refuse_unknown([str(name)], shipped(), "there is no recipe or file")
        path = FOLDER / f"{name}.yaml"
    try:
        if path.stat().st_size > MOST_BYTES or _size(path.read_bytes()) > MOST_BYTES:
            raise InputError(f"the recipe {name} is over {MOST_BYTES:,} bytes long, with its aliases written out")
        recipe = yaml.load(path.read_bytes(), _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError) as error:  # the last two for a value such as `0x_` or `!!bool 2`
        raise InputError(f"the recipe {name} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise InputError(f"the recipe {name} must be a mapping of keys to values")
    recipe = {str(key).lower().replace("-", "_"): value for key, value in recipe.items()}
    formats.RECIPE.check({"format_version": recipe.pop("format_version", 1)}, set())
    refuse_unknown(recipe, ["model", *Options.model_fields], f"{name} has an unknown key")
    return recipe


def with_recipe(command: str, model: Any, recipe: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model and the options to run with. What the caller gave overrides the recipe."""
    if recipe is None and is_recipe(model):
        model, recipe = None, model
    options = {} if recipe is None else read_recipe(recipe)
    given = {name: value for name, value in {**given, "model": model}.items() if value is not None}
    replaced = [*_HEADS, "kv_length"] if {"full", "full_layers", "pattern"} & set(given) else []
    replaced += ["pattern"] if {"window", "sinks", *_HEADS} & set(given) else []
    replaced += set(Options.model_fields) - set(names_for(command))
    replaced += _HEADS if {"kv_budget", "keep"} & set(given) else []
    replaced += ["window", "sinks"] if "pattern" in given else []
    replaced += ["column", "data_config", "data_split"] if "data" in given else []
    options = {name: value for name, value in options.items() if name not in replaced} | given
    if options.get("model") is None:
        raise InputError("give a model, as a Hub id or a folder, or a recipe that names one")
    return options.pop("model"), options
