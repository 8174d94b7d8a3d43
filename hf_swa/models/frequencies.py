"""A model's rotary frequencies, for code that has no Transformers model to read them from."""

from typing import Any

from transformers import AutoModel

from .spec import ModelSpec, RotarySpec
from .twin import build_twin


def frequencies_of(config: Any, spec: ModelSpec) -> dict[RotarySpec, list[float]]:
    twin = build_twin(AutoModel.from_config, config)
    return {each: twin.get_buffer(f"{each.module}.{each.buffer}").tolist() for each in spec.rotaries}
