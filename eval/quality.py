"""Measure one variant's retrieval and perplexity on real prose, or its LAMBADA accuracy, and add it to the results.

The wording, seed and text here are used nowhere in calibration, training or the choice of defaults.
"""

import argparse
import json
import random
import re
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from filelock import FileLock
from tqdm.auto import tqdm

import hf_swa
from hf_swa.data.prompts import Frame, encode, insert
from hf_swa.data.tasks import PLACES
from hf_swa.evaluation.perplexity import perplexity
from hf_swa.evaluation.reading import Reader
from hf_swa.hub.source import ModelSource
from hf_swa.models.families import kv_heads
from hf_swa.spec.budget import kv_bytes

from .pages import RESULTS

FILE = RESULTS / "quality.json"
STEM, DEPTHS, SEED = " The lucky number for {} is", (0.05, 0.23, 0.41, 0.59, 0.77), 4181
SEGMENTS, UNAFFECTED = 8, 132


Fact = tuple[list[int], list[int]]  # its cue and its answer


def haystack(tokenizer: Any, text: list[int], length: int, index: int) -> tuple[list[int], list[Fact]]:
    """Prose with a fact at each depth, all beyond the window."""
    rng, opening = random.Random(f"needle {SEED} {length} {index}"), Frame.plain(tokenizer).opening
    first = rng.randrange(len(text))
    facts = [
        (encode(tokenizer, STEM.format(place)), encode(tokenizer, f" {rng.randrange(10**4, 10**5)}"))
        for place in rng.sample(PLACES[:14], len(DEPTHS))
    ]
    needles = [cue + answer + encode(tokenizer, ".") for cue, answer in facts]
    count = length - len(opening) - max(map(len, needles)) + 1 - sum(map(len, needles))
    places = [(round(depth * count), needle) for depth, needle in zip(DEPTHS, needles, strict=True)]
    assert count - places[-1][0] > UNAFFECTED
    return opening + insert([text[(first + i) % len(text)] for i in range(count)], places)[0], facts


@torch.no_grad()
def ask_in_turn(
    model: Any, text: list[int], facts: list[Fact], stop: list[int], rng: random.Random
) -> list[dict[str, float]]:
    """The questions follow the text in a random order, each followed by its right answer."""
    ids, spans = list(text), []
    for cue, answer in rng.sample(facts, len(facts)):
        spans.append(torch.arange(len(answer)) + len(ids + cue))
        ids += cue + answer + stop
    tokens, keep = torch.tensor(ids, device=model.device), len(ids) - len(text)
    log_probs = model(tokens[None], logits_to_keep=keep).logits[0].float().log_softmax(-1)
    scored = [(log_probs[span - 1 - len(text)], tokens[span, None]) for span in spans]
    return [
        {"correct": rows.argmax(-1, keepdim=True).equal(gold), "log_prob": rows.gather(1, gold).sum().item()}
        for rows, gold in scored
    ]


def retrieval(model: Any, tokenizer: Any, path: Path, length: int, questions: int) -> dict[str, float]:
    text = encode(tokenizer, re.sub(r"\s+", " ", path.read_text(encoding="utf-8")))
    ending = (len(DEPTHS) - 1) * len(encode(tokenizer, STEM.format("Lisbon") + " 12345."))  # the other questions
    haystacks = [haystack(tokenizer, text, length - ending - 8, index) for index in range(questions // len(DEPTHS))]
    rng, stop = random.Random(SEED), encode(tokenizer, ".")
    records = [record for stack in tqdm(haystacks) for record in ask_in_turn(model, *stack, stop, rng)]
    figures = {key: float(mean(record[key] for record in records)) for key in ("correct", "log_prob")}
    if length <= 2048:  # pieces from all over the text
        starts = range(0, len(text) - length - 1, len(text) // SEGMENTS)[:SEGMENTS]
        spread = [token for start in starts for token in text[start : start + length + 1]]
        figures["perplexity"] = perplexity(Reader(model), tokenizer, spread, length, UNAFFECTED, SEGMENTS)["value"]
    return {**figures, "questions": len(records)}


@torch.no_grad()
def lambada(model: Any, tokenizer: Any, path: Path) -> dict[str, float]:
    """As lm-eval's lambada_openai scores it: greedy decoding must give the whole last word."""
    passages = [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]
    cases = [(encode(tokenizer, text), len(encode(tokenizer, text.rsplit(" ", 1)[0].rstrip()))) for text in passages]
    cases.sort(key=lambda case: len(case[0]))
    hits = []
    for first in tqdm(range(0, len(cases), 8)):
        batch = cases[first : first + 8]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row, _ in batch], True).to(model.device)
        for hidden, (row, start) in zip(model.base_model(ids, use_cache=False)[0], batch, strict=True):
            hits.append(
                model.get_output_embeddings()(hidden[start - 1 : len(row) - 1]).argmax(-1).tolist() == row[start:]
            )
    return {"correct": float(mean(hits)), "questions": len(hits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a stock model or a patched checkpoint")
    parser.add_argument("file", type=Path, help="prose as .txt, or LAMBADA as .jsonl")
    parser.add_argument("--base", required=True, help="the model's name in the tables")
    parser.add_argument("--method", required=True, help="the variant's name in the tables")
    parser.add_argument("--pattern", help="a pattern.json to patch a stock model with")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--questions", type=int, default=200)
    arguments = parser.parse_args()
    source = ModelSource(arguments.model)
    pattern = hf_swa.Pattern.read(arguments.pattern) if arguments.pattern else source.pattern
    model = source.load(torch.device("cuda" if torch.cuda.is_available() else "cpu"), "auto")
    if pattern:
        hf_swa.patch(model, pattern)
    config, length = model.config, arguments.length
    full = pattern.num_full_heads / config.num_hidden_layers / kv_heads(config) if pattern else 1.0
    if arguments.file.suffix == ".jsonl":
        task, figures = "LAMBADA", lambada(model, source.tokenizer, arguments.file)
    else:
        task, figures = (
            f"{length} tokens",
            retrieval(model, source.tokenizer, arguments.file, length, arguments.questions),
        )
        figures["kv"] = kv_bytes(config, pattern, length) / kv_bytes(config, None, length)
    key = {"base": arguments.base, "task": task, "method": arguments.method, "full": round(full, 4)}
    print(key | figures)
    with FileLock(FILE.with_suffix(".lock")):
        rows = json.loads(FILE.read_text()) if FILE.exists() else []
        rows = [row for row in rows if not key.items() <= row.items()] + [key | figures]
        FILE.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
