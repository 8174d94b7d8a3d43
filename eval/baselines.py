"""Write the patterns that ours are compared with: window + sinks, alternating layers, and DuoAttention's loss.

DuoAttention (Xiao et al., 2024) learns blending gates under a hidden-state error on the answers plus an L1 penalty.
Here that loss gets the same samples and as many steps as our calibration, far fewer than its authors use.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

import hf_swa
from hf_swa.adapt import calibration
from hf_swa.data.corpus import prose
from hf_swa.data.sampling import corpus_size, sample_corpus
from hf_swa.hf.patching import make_pattern
from hf_swa.hub.source import ModelSource
from hf_swa.models.families import kv_heads
from hf_swa.planning.effort import EFFORTS
from hf_swa.spec.budget import Budget, Scores

PENALTY = 0.05


def duo_scores(model: Any, tokenizer: Any, start: hf_swa.Pattern, steps: int) -> Scores:
    count, length = corpus_size(model.config, start.window + start.sinks, EFFORTS["high"].documents)
    corpus = sample_corpus(model, tokenizer, count, length, seed=0, batch=count)
    samples = calibration.prepare(model, tokenizer, start, calibration.FOR_RETRIEVAL, prose(corpus.train, tokenizer), 0)
    gates = torch.ones(model.config.num_hidden_layers, kv_heads(model.config), requires_grad=True)
    optimizer = torch.optim.Adam([gates], lr=0.04)
    for step in tqdm(range(steps)):
        student, teacher, _, retrieved = calibration.hidden_states(model, samples[step], gates)
        loss = (student - teacher)[retrieved].float().square().mean() + PENALTY * gates.mean()
        (gates.grad,) = torch.autograd.grad(loss, gates)
        optimizer.step()
        gates.data.clamp_(0, 1)
    return Scores("head", gates.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--steps", type=int, required=True)
    arguments = parser.parse_args()
    source, start = ModelSource(arguments.model), hf_swa.Pattern(arguments.window)
    model, config = source.load(torch.device("cuda" if torch.cuda.is_available() else "cpu"), "auto"), source.config
    scores = duo_scores(model, source.tokenizer, start, arguments.steps)
    patterns = {f"duo-{full}": Budget(config, start, "head", full, None, None).choose(scores) for full in (0.125, 0.25)}
    patterns["window"] = start
    patterns["alternating"] = make_pattern(config, start.window, full_layers=range(0, config.num_hidden_layers, 2))
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, pattern in patterns.items():
        (arguments.out / f"{name}.json").write_text(pattern.to_json())


if __name__ == "__main__":
    main()
