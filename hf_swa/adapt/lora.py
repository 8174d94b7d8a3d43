"""Adding a LoRA adapter, and folding a trained one into the weights."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from ..errors import InputError
from ..hf.adapters import WEIGHTS_FILE
from ..models.families import family_of


def add_adapter(model: Any, rank: int, targets: list[str] | None) -> Any:
    family = family_of(model.config)
    targets = targets or list(family.lora_targets)
    names = [name for name, _ in model.base_model.named_modules()]
    if unknown := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
        raise InputError(f"lora_targets: the model's layers have no module {', '.join(unknown)}")
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=family.transposed_weights)
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"lora_targets: {error}") from error


def merge(adapted: Any, folder: Path) -> Any:
    """Load the adapter in `folder` into `adapted` and fold it in. Each sum is taken in float32 and rounded once."""
    set_peft_model_state_dict(adapted, load_file(folder / WEIGHTS_FILE))
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            dtype = next(base.parameters()).dtype
            base.float()
            layer.merge(safe_merge=True)
            base.to(dtype)
    return adapted.unload()
