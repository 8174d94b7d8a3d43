"""`train`: adapt the model to a pattern with LoRA."""

import copy
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from ..adapt import calibration
from ..adapt.lora import add_adapter
from ..adapt.trainer import Schedule, steps_done, train_adapter
from ..data.packing import PackedSamples
from ..data.retrieval import RetrievalSamples
from ..errors import InputError
from ..hf.adapters import CONFIG_FILE, WEIGHTS_FILE
from ..hf.patching import patch
from ..models.parts import auto_class
from ..spec.pattern import Pattern
from .calibrate import choose_pattern
from .job import Job
from .output import Location, written
from .patch import save_checkpoint
from .recipes import with_recipe


class TrainSpec:
    """What to train on. Making it checks the options, and does no long work."""

    def __init__(self, job: Job) -> None:
        self.job, options, config = job, job.options, job.source.config
        job.check_length("train_length", job.train_length)
        if job.batch_size % job.processes.count:
            raise InputError(f"batch_size {job.batch_size} does not divide among {job.processes.count} processes")
        if options.objective != "distill" and job.data is None:
            raise InputError(f"the {options.objective} objective needs data; give --data")
        if options.lora_rank > (most := max(config.get_text_config().hidden_size, 256)):
            raise InputError(f"lora_rank must be at most {most}, as no layer could use more; got {options.lora_rank}")
        if getattr(config, "quantization_config", None):
            raise InputError("an adapter cannot be merged exactly into quantized weights; give the unquantized model")
        if options.lora_targets:
            with torch.device("meta"):
                add_adapter(
                    auto_class(config).from_config(copy.deepcopy(config)), options.lora_rank, options.lora_targets
                )
        packs = not job.source.spec.is_recurrent  # whose state would run from one document into the next
        self.packed = job.data and PackedSamples(
            job.source.tokenizer, job.data.train, job.train_length, options.objective == "chat", options.seed, packs
        )

    def workload(self) -> dict[str, Any]:
        job, is_sharded = self.job, os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        left = 0 if job.output.is_done("saved") else job.steps - steps_done(job.output.training)
        flags = {name: getattr(job.options, name) for name in ("lora_rank", "lora_targets", "gradient_checkpointing")}
        return flags | {
            "steps": left,
            "train_length": job.train_length,
            "accumulation": job.batch_size // job.processes.count,
            "distills": job.options.objective == "distill",
            "shards": job.processes.count if is_sharded else 1,
        }

    @property
    def settings(self) -> dict[str, Any]:
        """For the results."""
        job, names = self.job, ("objective", "learning_rate", "lora_rank", "load_in_4bit")
        steps = {"calibration_steps": job.calibration_steps, "training_steps": job.steps}
        sizes = {"train_length": job.train_length, "batch_size": job.batch_size}
        return steps | (sizes | {name: getattr(job.options, name) for name in names} if job.steps else {})

    def sources(self) -> list[Any]:
        """Self-distillation learns from retrieval samples, in turn with the user's documents if there are any."""
        job, tokenizer = self.job, self.job.source.tokenizer
        sources: list[Any] = [self.packed] if self.packed else []
        if job.options.objective == "distill":
            named = job.options.kv_length, *(job.options.lengths or ())
            text, reach = job.training_text(), calibration.reach(job.source.spec, job.start, *named)
            seed = job.options.seed + 1  # not calibration's samples
            sources.insert(0, RetrievalSamples(tokenizer, text, job.train_length, job.start.window, reach, seed))
        return sources


def train_lora(job: Job, spec: TrainSpec, pattern: Pattern) -> Path | None:
    """Train on every process. Returns the adapter's folder, or None if there is nothing to merge."""
    if not job.steps or job.output.is_done("saved"):
        return None
    with job.processes.main_first():
        sources = spec.sources()
        if job.processes.is_main:
            job.output.claim()
    shared = ("objective", "learning_rate", "lora_rank", "lora_targets", "save_steps", "seed")
    schedule = Schedule(
        steps=job.steps,
        processes=job.processes.count,
        accumulation=job.batch_size // job.processes.count,
        activations=job.memory.training,
        **{name: getattr(job.options, name) for name in shared},
    )
    trained = train_adapter(patch(job.load(), pattern), job.source.spec, sources, schedule, job.output.training)
    adapter = job.output.path / "adapter"
    if job.processes.is_main:
        adapter.mkdir(exist_ok=True)
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            shutil.copyfile(trained / name, adapter / name)
    return adapter


def train(model: Location | None = None, *, out: Location, recipe: Location | None = None, **options: Any) -> Pattern:
    """Adapt the model to a pattern with LoRA, and save it merged. `model` may be a recipe. Returns the pattern."""
    job = Job("train", out, *with_recipe("train", model, recipe, options))
    with job.running(training := TrainSpec(job)):
        pattern = choose_pattern(job)
        adapter = train_lora(job, training, pattern)
        if job.processes.is_main:
            save_checkpoint(job, pattern, adapter)
    return pattern


def run(**arguments: Any) -> str:
    return written(train(**arguments), arguments["out"])
