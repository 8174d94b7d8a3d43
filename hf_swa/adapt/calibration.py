"""Finding the KV heads that need full attention.

The heads are first ranked by how much they read a passage while the model repeats it. Then each gets a gate that blends
its full and its windowed output. The gates start from that ranking, and learn to keep the model's outputs while their
sum is squeezed, so they compete for what is left. A head's score is its gate's mean over the run: how long it held out.
One run thus ranks the heads for every budget.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..console import progress
from ..data.corpus import prose, read_corpus
from ..data.files import Data
from ..data.prompts import Sample
from ..data.retrieval import RetrievalSamples
from ..data.sampling import corpus_size, sample_corpus
from ..errors import InputError, UnsupportedError
from ..hf.patching import patch, set_backend, unpatch
from ..models.inspection import model_spec
from ..models.parts import transformers_models
from ..models.spec import ModelSpec
from ..planning import machine
from ..planning.effort import DEFAULT_EFFORT, effort_named
from ..planning.footprint import Footprint, kv_shape
from ..planning.pieces import RECITALS
from ..runtime.attachment import attachment_of
from ..spec.budget import Budget, Scores
from ..spec.pattern import DEFAULT_SINKS, Pattern, whole_number
from .activations import activations
from .losses import divergence
from .passes import gated_plan, unpatched_plan, watched_plan

TRAVEL = 0.55  # a gate's learning rate, times the root of the steps
FIRST_SHARE, LAST_SHARE = 0.45, 0.13  # of the gates' sum
TIE_BREAK = 0.01  # the first ranking's part in a score
ANSWER_WEIGHT = 0.5


class Focus(NamedTuple):
    """The size of calibration's samples. Heads that retrieve past a small window do so past any, so they are short."""

    window: int
    length: int


def choose_focus(spec: ModelSpec, start: Pattern) -> Focus:
    scale = min(max(start.window // 512, 1), 4)
    return Focus(min(64 * scale, start.window), min(512 * scale + start.sinks // 8 * 8, spec.context))


def calibrate(
    model: Any,
    tokenizer: Any,
    window: int,
    *,
    full: float | None = None,
    sinks: int = DEFAULT_SINKS,
    unit: str = "head",
    kv_budget: str | float | None = None,
    kv_length: int | None = None,
    kv_dtype: str | None = None,
    data: str | os.PathLike[str] | None = None,
    column: str | None = None,
    effort: str = DEFAULT_EFFORT,
    calibration_steps: int | None = None,
    scores: str | os.PathLike[str] | None = None,
    save_scores: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Pattern:
    """Choose the KV heads that keep full attention. The model is left as it was found.

    Args:
        full: At most this share of the KV heads stays full. Default 0.25.
        unit: "head", or "layer" to keep whole layers full.
        kv_budget: Instead of `full`: the cache's size at `kv_length` tokens, as "2GiB" or a share of the unpatched.
        kv_dtype: What full heads are rounded to, or "none". By default none, or what `kv_budget` chooses.
        data: A file or Hub dataset to hide facts in, read from `column`. By default, the model's own samples.
        effort: "low", "medium", "high" or "max": how much text is sampled, and the default of `calibration_steps`.
        scores: A file of scores from an earlier run, so that none is needed now.
        save_scores: Where to write the scores.
    """
    top, spec, start = transformers_models(model)[0], model_spec(model), Pattern(window, sinks)
    check_has_effect(spec, start)
    budget = Budget(kv_shape(spec, top.config), start, unit, full, kv_budget, kv_length, kv_dtype)
    level, unaffected = effort_named(effort), window + sinks
    steps = level.calibration_steps if calibration_steps is None else calibration_steps
    steps = whole_number("calibration_steps", steps, 1)
    if spec.is_encoder and scores is None:
        raise UnsupportedError("calibration needs a causal language model, not an encoder")
    if top.get_output_embeddings() is None and scores is None:
        raise InputError("calibration needs the model's language-model head; load it with AutoModelForCausalLM")
    if save_scores is not None and not Path(save_scores).parent.is_dir():
        raise InputError(f"cannot write {save_scores}: its folder does not exist")
    found = None if scores is None else Scores.read(scores, budget.kv, unit)
    if found is None and (budget.needs_scores or save_scores is not None):
        corpus = None if data is None else read_corpus(Data(os.fspath(data), column), tokenizer, unaffected, 0, False)
        with _borrowed(model), _in_a_fast_dtype(top), machine.current(top.device):
            focus, footprint = choose_focus(spec, start), Footprint(top.config, top.dtype)
            room = machine.free_memory(top.device)
            if corpus is None:
                count, length = corpus_size(top.config, unaffected, level.documents)
                corpus = sample_corpus(
                    top, tokenizer, count, length, seed, footprint.sampling_batch(count, length, room)
                )
            mode = "keep" if footprint.calibration(focus.length, "keep") <= room else "recompute"
            found = score_heads(top, spec, tokenizer, budget, focus, prose(corpus.train, tokenizer), steps, seed, mode)
    if found and save_scores is not None:
        Path(save_scores).write_text(json.dumps(found.to_dict()), encoding="utf-8")
    return budget.choose(found)


@contextlib.contextmanager
def _borrowed(model: Any) -> Iterator[None]:
    """Unpatched and in evaluation mode for a while."""
    attachment = attachment_of(base := transformers_models(model)[-1])
    modes = [(module, module.training) for module in model.modules()]
    try:
        unpatch(model).eval()
        yield
    finally:
        set_backend(patch(model, attachment.pattern), attachment.backend) if attachment else unpatch(model)
        if attachment and (restored := attachment_of(base)):
            restored.origin = attachment.origin  # of the weights as they were loaded, which may have been trained since
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def _in_a_fast_dtype(model: Any) -> Iterator[None]:
    """On a CPU, what the command line would compute in. Afterwards each weight has its own tensor again."""
    dtype = getattr(torch, machine.choose_dtype(model.dtype, model.device))
    converts = model.device.type == "cpu" and not getattr(model, "is_quantized", False)
    own = [(p, p.data) for p in model.parameters() if converts and p.dtype == model.dtype != dtype]
    try:
        for parameter, data in own:
            parameter.data = data.to(torch.float32)  # which holds float16 exactly too
        yield
    finally:
        for parameter, data in own:
            parameter.data = data


@contextlib.contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """Or every layer would keep its input, for a gradient of its weights that nobody asks for."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        model.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def check_has_effect(spec: ModelSpec, pattern: Pattern) -> None:
    if (context := spec.context) <= pattern.window + pattern.sinks:
        raise InputError(
            f"the model takes at most {context} tokens, so a window of {pattern.window} with {pattern.sinks} sinks "
            "changes nothing; choose a smaller window"
        )
    if all(map(pattern.leaves_alone, spec.native_windows)):
        raise InputError(f"every layer already has a window of at most {pattern.window}; choose a smaller window")


def reach(spec: ModelSpec, pattern: Pattern, *named: int | None) -> int:
    """The longest distance that samples show the model: at least each length that the user has `named`."""
    return min(max(32 * pattern.window, 4096, *filter(None, named)), spec.context)


def _project(gates: Tensor, total: float) -> Tensor:
    """The nearest gates in [0, 1] whose sum is `total`."""
    low, high = float(gates.detach().min()) - 1, float(gates.detach().max())
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if (gates - middle).clamp(0, 1).sum() > total else (low, middle)
    return (gates - high).clamp(0, 1)


def _direction(gradient: Tensor) -> Tensor:
    """Every sample gets an equal say. The gates share one scale, as Adam would treat slight and great needs alike."""
    return (gradient / (gradient.abs().quantile(0.75) + 1e-12)).clamp(-3, 3)


def _gate_numbers(spec: ModelSpec, budget: Budget) -> Tensor:
    """[layers, KV heads]: which of the budget's choices decides each head, or -1 where none does."""
    numbers = torch.full((len(spec.layers), max(spec.kv_heads)), -1)
    for number, (layer, heads) in enumerate(budget.choices):
        numbers[layer, heads] = number
    return numbers[[layer if source is None else source for layer, source in enumerate(spec.sources)]]


def _hidden_states(model: Any, sample: Sample, gates: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last hidden states with the gates and without the patch, then the sample's two masks."""
    base = model.base_model
    ids, positions = (torch.tensor([part], device=base.device) for part in sample[:2])
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    with torch.no_grad():
        teacher = base(**inputs, swa_plan=unpatched_plan(base, positions))[0][0]
    student = base(**inputs, swa_plan=gated_plan(base, positions, gates))[0][0]
    return student, teacher, torch.tensor(sample.scored), torch.tensor(sample.retrieved)


def _loss(head: Any, student: Tensor, teacher: Tensor, scored: Tensor, retrieved: Tensor) -> Tensor:
    """The logarithms put the two errors on one scale, whatever the model."""
    text, answers = ((divergence(head, student[x], teacher[x]).abs() + 1e-4).log() for x in (scored, retrieved))
    return text + ANSWER_WEIGHT * answers


@torch.no_grad()
def _first_ranking(model: Any, samples: RetrievalSamples, numbers: Tensor, count: int) -> Tensor:
    """For each of the `count` choices, from 0 for the one that reads the least of a repeated passage up to 1."""
    base, reading = model.base_model, torch.zeros(count + 1)  # the last is for heads that no choice decides
    for index in range(RECITALS):
        tokens, passage = samples.recital(index)
        ids, positions = (torch.tensor([part], device=base.device) for part in (tokens, range(len(tokens))))
        base(
            input_ids=ids,
            position_ids=positions,
            use_cache=False,
            swa_plan=(plan := watched_plan(base, positions, passage)),
        )
        for layer, heads in plan.attention.items():
            reading.index_add_(0, numbers[layer, : len(heads)] % (count + 1), heads)
    return reading[:count].argsort(stable=True).argsort() / max(count - 1, 1)


@torch.inference_mode(False)
@torch.enable_grad()
def score_heads(
    model: Any,
    spec: ModelSpec,
    tokenizer: Any,
    budget: Budget,
    focus: Focus,
    text: np.ndarray,
    steps: int,
    seed: int,
    mode: str,
) -> Scores:
    """Leaves the model patched. `mode` says what becomes of the activations."""
    head, longest = spec.logits_of(model), reach(spec, budget.start, budget.length if budget.limit else None)
    patch(model, Pattern(focus.window, budget.start.sinks, kv_dtype=budget.start.kv_dtype))
    samples, numbers = (
        RetrievalSamples(tokenizer, text, focus.length, focus.window, longest, seed),
        _gate_numbers(spec, budget),
    )
    with _frozen(model):
        ranks = _first_ranking(model, samples, numbers, len(budget.choices))
    gates = _project(2 * ranks - 1, len(ranks) * FIRST_SHARE).requires_grad_()
    history = []

    def spread(values: Tensor) -> Tensor:
        return torch.cat([values, torch.ones(1)])[numbers]

    for step in progress("Calibrating", "step", range(steps)):
        with _frozen(model), activations(model, mode):
            by_layer = [row[:heads] for row, heads in zip(spread(gates), spec.kv_heads, strict=True)]
            loss = _loss(head, *_hidden_states(model, samples[step], by_layer))
            (gradient,) = torch.autograd.grad(loss, gates)
        if not gradient.isfinite().all():
            raise FloatingPointError("calibration met a NaN or infinite gradient; try the model in bfloat16 or float32")
        with torch.no_grad():
            share = FIRST_SHARE * (LAST_SHARE / FIRST_SHARE) ** ((step + 1) / steps)
            gates.copy_(_project(gates - TRAVEL / steps**0.5 * _direction(gradient), len(gates) * share))
            history.append(gates.clone())
    scores = torch.stack(history).mean(0).lerp(ranks, TIE_BREAK)
    return Scores(budget.unit, spread(scores).double().round(decimals=6).tolist())
