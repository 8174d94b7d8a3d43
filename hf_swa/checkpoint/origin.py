"""Which commit of which Hub repository a loaded model came from."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import safe_open


def origin_of(model: Any) -> dict[str, str] | None:
    """None for a local model, whose path must not be published.

    Newer Transformers releases do not keep the commit, so it is looked up in the download cache.
    """
    name = str(model.config.name_or_path)
    if not name or name.count("/") > 1 or Path(name).exists():
        return None
    if commit := getattr(model.config, "_commit_hash", None):
        return {"name": name, "revision": commit}
    cached = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    snapshots = [path.parent for path in cached.glob("snapshots/*/config.json")]
    if len(snapshots) > 1:
        main = (cached / "refs/main").read_text() if (cached / "refs/main").exists() else None
        snapshots = sorted((path for path in snapshots if _holds(path, model)), key=lambda path: path.name != main)
    return {"name": name, "revision": snapshots[0].name} if snapshots else None


def _holds(snapshot: Path, model: Any) -> bool:
    """Whether the snapshot has the model's first embeddings."""
    weight = model.get_input_embeddings().weight
    name = next(name for name, each in model.base_model.named_parameters() if each is weight)
    for path in snapshot.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if key.endswith(name) and not weight.is_meta:
                    return torch.equal(file.get_slice(key)[:64].to(weight.dtype), weight[:64].detach().cpu())
    return False
