"""Adding a LoRA adapter, and folding a trained one into the weights."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from ..errors import InputError
from ..hf.adapters import WEIGHTS_FILE
from ..models.inspection import model_spec


def add_adapter(model: Any, rank: int, targets: list[str] | None) -> Any:
    """On the text decoder alone: the towers of a multimodal model would get no gradient."""
    spec = model_spec(model)
    if targets:
        names = [name for name, _ in spec.decoder_of(model).named_modules(prefix=spec.decoder)]
        found = {target: [name for name in names if name.endswith(f".{target}")] for target in targets}
        if unknown := [target for target in targets if not found[target]]:
            raise InputError(f"lora_targets: the model's layers have no module {', '.join(unknown)}")
        targets = [name for target in targets for name in found[target]] if spec.decoder else targets
    targets = targets or list(spec.lora_targets)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, fan_in_fan_out=spec.transposed_weights)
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
