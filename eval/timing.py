"""How one figure is measured. Each function returns a trial: a call that runs once and reports its figures."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor

from .contenders import twin

Trial = Callable[[], dict[str, float]]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def prompts(lengths: list[int], device: str) -> dict[str, Tensor]:
    """Random tokens, left-padded."""
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(5, 1000, mask.shape, generator=torch.Generator().manual_seed(width))
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


class _Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times = [now()]

    def put(self, _: Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


def generation(model: Any, inputs: dict[str, Tensor], new: int = 1, **options: Any) -> Trial:
    """Through stock `generate`: seconds to the first token, the median for each later one, and memory."""

    def trial() -> dict[str, float]:
        on_gpu = model.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        held, clock = torch.cuda.memory_allocated() if on_gpu else 0, _Clock()
        lengths = {"min_new_tokens": new, "max_new_tokens": new}
        out = model.generate(
            **inputs,
            **lengths,
            **options,
            do_sample=False,
            pad_token_id=0,
            streamer=clock,
            return_dict_in_generate=True,
        )
        start, _, *tokens = clock.times
        figures = {
            "first token": tokens[0] - start,
            "total": tokens[-1] - start,
            "KV cache": _bytes(out.past_key_values),
        }
        if new > 1:
            figures["decode"] = statistics.median(b - a for a, b in zip(tokens, tokens[1:], strict=False))
        if on_gpu:
            figures["memory"] = torch.cuda.max_memory_allocated() - held
        return figures

    return trial


def fullest_batch(model: Any, inputs: dict[str, Tensor], figure: str, steps: int = 32) -> Trial:
    """A step's seconds for each row, with copies of the prompt's cache in 85% of the free memory."""

    @torch.no_grad()
    def trial() -> dict[str, float]:
        cache, ids = model(**inputs, logits_to_keep=1).past_key_values, inputs["input_ids"]
        rows = 2
        if ids.is_cuda:
            torch.cuda.empty_cache()
            rows = int(0.85 * torch.cuda.mem_get_info()[0] / _bytes(cache))
        cache.batch_repeat_interleave(rows)
        ids = torch.cat([ids, ids[:, -1:]], 1).repeat(rows, 1)
        inputs_of_rows = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {figure: generation(model, inputs_of_rows, steps, past_key_values=cache)()["decode"] / rows}

    return trial


def _bytes(cache: Any) -> int:
    return getattr(cache, "nbytes", None) or sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def call(work: Callable[[], Any], figure: str, loops: int = 1) -> Trial:
    def trial() -> dict[str, float]:
        start = now()
        for _ in range(loops):
            work()
        return {figure: (now() - start) / loops}

    return trial


def lora_step(model: Any, ids: Tensor) -> Trial:
    """What a user's training loop does: forward with labels, backward and AdamW, on a rank-16 adapter."""
    config = LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    adapted = get_peft_model(twin(model), config).train()
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad])

    def step() -> None:
        adapted(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return call(step, "LoRA step")


def compare(trials: dict[str, Trial], repeats: int, warm_up: bool) -> dict[str, dict[str, float]]:
    """Each contender's best of `repeats`, taken in turns. A warm-up run is timed apart, as set-up."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in trials}
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(repeats + warm_up):
        for name, trial in trials.items():
            start = now()
            runs[name].append(trial())
            seconds[name].append(now() - start)
    best = {name: {key: min(run[key] for run in each[warm_up:]) for key in each[0]} for name, each in runs.items()}
    if warm_up:
        for name, (first, *later) in seconds.items():
            best[name]["set-up"] = max(first - min(later), 0)
    return best


def check_agreement(actual: Tensor, expected: Tensor) -> None:
    error = ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error < (1e-3 if expected.dtype == torch.float32 else 0.1):
        raise AssertionError(f"the contenders disagree: relative error {error:.2g}")
