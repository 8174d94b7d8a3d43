"""The training stage of a job."""

import os
import shutil
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..adapt import calibration
from ..data.packing import PackedSamples
from ..data.retrieval import RetrievalSamples
from ..errors import InputError
from ..hf.adapters import CONFIG_FILE, WEIGHTS_FILE
from ..hf.patching import patch
from ..models.families import native_windows
from ..spec.pattern import NO_SOFTMAX
from .job import Job


class Adaptation:
    """Making it checks its inputs; `run` does the work."""

    def __init__(self, job: Job) -> None:
        self.job, options = job, job.options
        job.check_length("train_length", job.train_length)
        if job.batch_size % job.processes.count:
            raise InputError(f"batch_size {job.batch_size} does not divide among {job.processes.count} processes")
        if options.objective != "distill" and job.data is None:
            raise InputError(f"the {options.objective} objective needs data; give --data")
        if options.lora_rank > (most := max(job.source.config.hidden_size, 256)):
            raise InputError(f"lora_rank must be at most {most}, as no layer could use more; got {options.lora_rank}")
        if getattr(job.source.config, "quantization_config", None):
            raise InputError("an adapter cannot be merged exactly into quantized weights; give the unquantized model")
        if options.lora_targets:
            with torch.device("meta"):
                self._add_adapter(AutoModelForCausalLM.from_config(job.source.config))
        packs = NO_SOFTMAX not in native_windows(job.source.config)
        self.packed = job.data and PackedSamples(
            job.source.tokenizer, job.data.train, job.train_length, options.objective == "chat", options.seed, packs
        )

    def _add_adapter(self, model: Any) -> Any:
        from ..adapt.lora import add_adapter

        return add_adapter(model, self.job.options.lora_rank, self.job.options.lora_targets)

    def workload(self) -> dict[str, Any]:
        from ..adapt.trainer import steps_done

        job, is_sharded = self.job, os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        left = 0 if job.workspace.is_done("saved") else job.steps - steps_done(job.workspace.work / "training")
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
        names = ("objective", "learning_rate", "lora_rank", "load_in_4bit")
        settings = {
            "training_steps": self.job.steps,
            "train_length": self.job.train_length,
            "batch_size": self.job.batch_size,
        }
        return (
            settings | {name: getattr(self.job.options, name) for name in names}
            if self.job.steps
            else {"training_steps": 0}
        )

    def run(self) -> None:
        """Train on every process, then save the merged checkpoint and the adapter from the main one."""
        from ..adapt.lora import merge
        from ..adapt.trainer import Schedule, train_adapter

        job, options = self.job, self.job.options
        is_saved = job.workspace.is_done("saved")
        job.processes.wait()  # all have looked at the folder before any writes to it
        folder = job.workspace.work / "training"
        with job.processes.main_first():
            pattern, steps = job.pattern, job.steps
            sources = self._sources() if steps and not is_saved else []
            if job.processes.is_main and sources:
                job.workspace.claim()
        adapter = None
        if sources:
            shared = ("objective", "learning_rate", "lora_rank", "lora_targets", "save_steps", "seed")
            schedule = Schedule(
                steps=steps,
                processes=job.processes.count,
                accumulation=job.batch_size // job.processes.count,
                activations=job.fit.training,
                **{name: getattr(options, name) for name in shared},
            )
            adapter = train_adapter(patch(job.load(), pattern), sources, schedule, folder)
        if not job.processes.is_main:
            return
        if adapter:
            (job.workspace.out / "adapter").mkdir(exist_ok=True)
            for name in (CONFIG_FILE, WEIGHTS_FILE):
                shutil.copyfile(adapter / name, job.workspace.out / "adapter" / name)
        job.save(lambda model: merge(self._add_adapter(model), adapter) if adapter else model)
        shutil.rmtree(folder, ignore_errors=True)

    def _sources(self) -> list[Any]:
        """Self-distillation learns from retrieval samples, in turn with the user's documents if there are any."""
        job, tokenizer = self.job, self.job.source.tokenizer
        sources: list[Any] = [self.packed] if self.packed else []
        if job.options.objective == "distill":
            text, reach = job.training_text, calibration.reach(job.source.config, job.start)
            seed = job.options.seed + 1  # not calibration's samples
            sources.insert(0, RetrievalSamples(tokenizer, text, job.train_length, job.start.window, reach, seed))
        return sources
