"""What a job announces before it starts: its work, and the time and memory that this should take."""

import torch

from ..console import columns
from ..spec.sizes import size
from . import machine
from .fitting import MemoryPlan
from .footprint import Footprint
from .pieces import RECITALS
from .workload import Workload

BESIDE_PRODUCTS = 1.3  # norms, activations and copies, on top of the matrix products
HOST_SECONDS = 1e-3  # that Python takes to run a layer


def forecast(work: Workload, fit: MemoryPlan, model: Footprint, device: torch.device, room: float) -> str:
    speed = machine.speed(device, getattr(torch, work.dtype), model.width)

    def passing(length: int, logits: int) -> float:
        operations = model.operations(length) + 2 * logits * model.width * model.vocabulary
        return BESIDE_PRODUCTS * operations / speed.operations + model.layers * HOST_SECONDS

    stages: list[tuple[str, float]] = []
    if work.documents:
        batch, length = fit.sampling_batch, work.document_length
        copied = model.weights + 4 * batch * model.cache(length // 2)
        step = batch * (passing(1, 1) - model.layers * HOST_SECONDS) + passing(0, 0) + copied / speed.bytes
        stages.append(
            (f"Sample {work.documents} documents of {length:,} tokens", work.documents / batch * length * step)
        )
    if work.calibration_steps:
        steps, length = work.calibration_steps, work.calibration_length
        step = (3.2 + (fit.calibration != "keep")) * passing(length, min(length, 256))
        seconds = RECITALS * passing(length, 0) + steps * step
        stages.append((f"Calibrate for {steps} steps of {length:,} tokens", seconds))
    if work.screening:
        stages.append(("Screen the candidates", sum(count * passing(n, n // 4) for n, count in work.screening)))
    if work.steps:
        length, passes = (
            work.train_length,
            2.2 + work.distills + {"keep": 0, "recompute": 1, "offload": 2}[fit.training],
        )
        step = work.accumulation * passes * passing(length, min(length, 300) if work.distills else length)
        times = f", up to {work.finalists} times" * (work.finalists > 1)
        stages.append((f"Train for {work.steps} steps of {length:,} tokens{times}", work.finalists * work.steps * step))
    if work.sides:
        longest, sides = max(work.lengths), len(work.sides)
        grid = (work.readings + 2) * sum(passing(length, 0) for length in work.lengths)  # 2 to measure the cost
        pieces = min(4, work.text_length / longest) * passing(longest, longest)
        seconds = sides * (grid + pieces) + (sides + 2 * (sides > 1)) * passing(work.stream, work.stream)
        seconds += sum(count * passing(length, 0) for length, count in work.passes)
        seconds += work.decoded * (passing(1, 1) + model.weights / speed.bytes)
        stages.append(
            (f"Evaluate up to {longest:,} tokens" + ", without lm-eval's time" * bool(work.max_length), seconds)
        )
    if not stages:
        return ""
    rows = [[f"  {name}", _duration(seconds)] for name, seconds in stages]
    weights = " on 4-bit weights" * work.load_in_4bit
    return (
        f"Expected: {_duration(sum(seconds for _, seconds in stages))} in {work.dtype}{weights} "
        f"({machine.describe(device)}), and at most {size(fit.peak)} of the {size(room)} free\n{columns(rows)}"
    )


def _duration(seconds: float) -> str:
    if seconds < 45:
        return "under a minute"
    return f"about {seconds / 60:.0f} min" if seconds < 6000 else f"about {seconds / 3600:.1f} h"
