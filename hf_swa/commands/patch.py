"""`patch`: save the model with a pattern."""

import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ..errors import InputError
from ..hf import fingerprint
from ..hf.files import SEEN
from ..hf.patching import patch
from ..hf.saving import staged
from ..spec.pattern import Pattern
from .calibrate import choose_pattern
from .job import Job
from .output import Location, as_json, written


def save_checkpoint(job: Job, pattern: Pattern, adapter: Path | None = None) -> None:
    """In the source's dtype, with the LoRA adapter in the folder `adapter` merged into its weights."""
    output = job.output

    def write() -> list[str]:
        model = job.load_as_stored()
        if adapter:
            from ..adapt.lora import add_adapter, merge

            model = merge(add_adapter(model, job.options.lora_rank, job.options.lora_targets), adapter)
        patch(model, pattern)
        output.claim()
        if not job.source.on_hub:  # for `eval`, which compares with it
            output.stage("source", lambda: fingerprint.content(job.source.folder()))
        with staged(output.path) as staging:
            # Published generation configs often break rules that Transformers checks only when saving.
            generation, model.generation_config = model.generation_config, GenerationConfig()
            model.save_pretrained(staging)
            generation.to_json_file(staging / "generation_config.json")
            job.source.save_beside_weights(staging)
            if len((seen := job.seen()).hashes):
                (staging / SEEN).write_bytes(as_json(seen.to_dict()))
            return sorted(path.name for path in staging.iterdir())

    if missing := [name for name in output.stage("saved", write) if not (output.path / name).exists()]:
        raise InputError(f"{output.path} was finished, but has since lost {', '.join(missing)}; choose a new folder")
    output.write_once("pattern.json", as_json(pattern.to_dict()))
    shutil.rmtree(output.training, ignore_errors=True)


def run(model: Location, out: Location, **options: Any) -> str:
    job = Job("patch", out, model, options)
    with job.running():
        pattern = choose_pattern(job)
        save_checkpoint(job, pattern)
    return written(pattern, out)
