"""Fitting a workload into memory: the fastest choices that fit, or a refusal with the flags that would."""

import functools
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch

from ..errors import InputError
from ..models.context import context_of
from ..runtime.prefill import chunk_tokens
from ..spec.sizes import size
from . import machine
from .footprint import Footprint, with_slack
from .pieces import MODES
from .workload import Workload


class MemoryPlan(NamedTuple):
    """None of these choices changes a result by more than rounding."""

    sampling_batch: int
    calibration: str  # what becomes of the activations
    training: str
    peaks: dict[str, int]  # for each stage, the bytes on the device

    @property
    def peak(self) -> int:
        return max(self.peaks.values(), default=0)


class MemoryPlanner:
    def __init__(self, work: Workload, device: torch.device, room: float) -> None:
        self.work, self.device, self.room, self.configs = work, device, room, [work.config, *work.sides]
        self._footprint = functools.cache(
            lambda index, dtype, in_4bit: Footprint(self.configs[index], getattr(torch, dtype), in_4bit)
        )

    def footprint(self, config: Any, work: Workload) -> Footprint:
        index = [each is config for each in self.configs].index(True)
        return self._footprint(index, work.dtype, work.load_in_4bit)

    def fit(self) -> MemoryPlan:
        """Raises an InputError if there is none."""
        work, fit = self.work, self.best(self.work)
        if fit.peak > self.room:
            stage, ways = max(fit.peaks, key=fit.peaks.__getitem__), list(self._ways())
            advice = f"It would fit with {', or with '.join(ways)}" if ways else "No flags would make it fit"
            raise InputError(
                f"{stage} needs about {size(fit.peak)} on {self.device}, which has {size(self.room)} for it. {advice}"
            )
        if work.steps:
            model, free = self.footprint(work.config, work), machine.free_memory(machine.HOST)
            offloaded = model.layer_inputs(work.train_length) * (fit.training == "offload")
            if (needed := max(model.merging(work.lora_rank, work.lora_targets) * work.saves, offloaded)) > free:
                flag = "a lower --train-length" if needed == offloaded else "fewer --lora-targets"
                raise InputError(
                    f"this needs about {size(needed)} of the host's memory, and {size(free)} is free; try {flag}"
                )
        return fit

    def best(self, work: Workload) -> MemoryPlan:
        """For each stage the fastest choice that fits, or else the smallest."""
        model, peaks = self.footprint(work.config, work), {}
        batch, calibration, training = 1, MODES[0], MODES[0]

        def first_that_fits(stage: str, needs: dict[str, int]) -> str:
            mode = next((mode for mode, count in needs.items() if count <= self.room), list(needs)[-1])
            peaks[stage] = needs[mode]
            return mode

        if work.documents:
            batch = model.sampling_batch(work.documents, work.document_length, self.room - model.weights)
            peaks["sampling"] = model.weights + with_slack(model.sampling(batch, work.document_length))
        if work.calibration_steps:
            needs = {
                mode: model.weights + with_slack(model.calibration(work.calibration_length, mode)) for mode in MODES[:2]
            }
            calibration = first_that_fits("calibration", needs)
        if work.steps:
            modes = {None: MODES, True: MODES[1:], False: MODES[:1]}[work.gradient_checkpointing]
            training = first_that_fits("training", {mode: self._training(model, work, mode) for mode in modes})
        for config in work.sides:
            for stage, count in self._evaluation(self.footprint(config, work), work).items():
                peaks[stage] = max(peaks.get(stage, 0), count)
        return MemoryPlan(batch, calibration, training, peaks)

    def _training(self, model: Footprint, work: Workload, mode: str) -> int:
        above = model.training(work.train_length, mode, work.lora_rank, work.lora_targets)
        above += model.layer_inputs(work.train_length) * (mode == "offload" and self.device.type == "cpu")
        # Each process loads all weights. Once they are sharded, it gathers the embeddings and two layers at a time.
        gathered = 2 * model.vocabulary * model.width * model.item + 2 * model.weights // model.layers
        held = min(model.weights // work.shards + gathered, model.weights)
        return max(held + with_slack(above), model.weights + with_slack(0))

    def _evaluation(self, model: Footprint, work: Workload) -> dict[str, int]:
        """Of the unpatched model, which takes the most. Past its context, only a bounded cache is run."""
        context, chunk = context_of(model.config), chunk_tokens(self.device.type)
        longest = min(max(work.lengths), context)
        above = {
            "the needle grid": model.grid(longest),
            "perplexity": model.stream(max(min(work.stream, context * 5 // 4), min(longest, work.text_length)), chunk),
            **({"lm-eval": model.harness(work.task_batch_size, work.max_length)} if work.max_length else {}),
        }
        if length := work.prompt_length:  # the original's output layer stays, beside each other model
            head = model.vocabulary * model.width * model.item
            above["the longest of prompts"] = model.stream(length, chunk) + head
        return {stage: model.weights + with_slack(count) for stage, count in above.items()}

    def _ways(self) -> Iterator[str]:
        """Flags that would fit: with the weights whole, and in 4 bits."""
        work = self.work
        halved = replace(work, dtype="bfloat16") if machine.has_bfloat16(self.device) else work
        for starts in ([work, halved], [replace(halved, load_in_4bit=True)] * (not work.load_in_4bit)):
            if found := next(filter(None, map(self._shrunk, starts)), None):
                yield f"`{_flags(work, found)}` ({size(self.best(found).peak)})"

    def _shrunk(self, work: Workload) -> Workload | None:
        while (fit := self.best(work)).peak > self.room:
            if (change := _smaller(work, max(fit.peaks, key=fit.peaks.__getitem__))) is None:
                return None
            work = replace(work, **change)
        return work


def _smaller(work: Workload, stage: str) -> dict[str, Any] | None:
    """The next change that makes a stage smaller. Lengths stay above the window, or they would be of no use."""
    least = max(work.unaffected * 5 // 4, 256)

    def halved(name: str, length: int) -> dict[str, Any] | None:
        shorter = length // 2 if length // 2 >= least else length * 3 // 4
        return {name: shorter} if shorter >= least else None

    if stage == "training":
        if work.gradient_checkpointing is False:
            return {"gradient_checkpointing": True}
        return (
            {"lora_rank": max(work.lora_rank // 2, 64)}
            if work.lora_rank > 64
            else halved("train_length", work.train_length)
        )
    if stage == "lm-eval":
        if work.task_batch_size > 1:
            return {"task_batch_size": work.task_batch_size // 2}
        return {"max_length": work.max_length // 2} if work.max_length >= 1024 else None
    if stage == "perplexity" and work.stream > max(work.lengths) and work.stream_length:
        return {"stream_length": work.stream_length // 2}
    if stage in ("perplexity", "the needle grid"):
        if len(work.lengths) > 1 and work.lengths[-2] >= least:
            return {"lengths": work.lengths[:-1]}
        shorter = halved("length", work.lengths[-1])
        return shorter and {"lengths": (*work.lengths[:-1], shorter["length"])}
    return None


def _flags(given: Workload, changed: Workload) -> str:
    words = []
    for name in (field.name for field in fields(Workload)):
        if (value := getattr(changed, name)) != getattr(given, name):
            words += [
                f"--{name.replace('_', '-')}",
                *(value if isinstance(value, tuple) else [value] * (value is not True)),
            ]
    return " ".join(map(str, words))
