"""Every figure in docs/streams.md: a long stream, GPT-2 past its table, and a pinned needle."""

import argparse
import json
import math
import random
import resource
import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_swa.data.prompts import encode
from hf_swa.data.tasks import PLACES
from hf_swa.evaluation.figures import perplexity_curves
from hf_swa.evaluation.perplexity import losses
from hf_swa.evaluation.reading import Reader

from . import pages
from .contenders import patched

FIRST = 10_000  # tokens skipped, to get past a book's table of contents


def load(name: str, path: Path, tokens: int) -> tuple[Any, Any, list[int]]:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    text = " ".join(path.read_text(encoding="utf-8-sig")[: 8 * (FIRST + tokens)].split())
    return model, tokenizer, encode(tokenizer, text)[FIRST : FIRST + tokens]


def perplexity(values: list[float]) -> float:
    return round(math.exp(mean(values)), 2)


def stream(path: Path) -> tuple[Any, str]:
    width, count = 2048, 50
    model, _, ids = load("HuggingFaceTB/SmolLM2-135M", path, width * count + 1)
    values, memory = {"window + sinks": []}, []
    for index, loss in enumerate(losses(Reader(patched(model, 512)), ids), 1):
        values["window + sinks"].append(loss)
        if index in (width * 5, width * count):
            memory.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    values["window"] = list(losses(Reader(patched(model, 512, sinks=0)), ids))
    values["unpatched"] = list(losses(Reader(model), ids[: 6 * width + 1]))
    curves = {
        name: [
            {"position": a + width, "perplexity": perplexity(each[a : a + width])} for a in range(0, len(each), width)
        ]
        for name, each in values.items()
    }
    (pages.DOCS / "stream.png").write_bytes(perplexity_curves(curves))
    stretches = [(0, 4), (4, 6), (6, 25), (25, 46), (46, 50)]
    rows = [
        [
            name,
            *(
                f"{perplexity(each[a * width : b * width]):,.1f}" if b * width <= len(each) else ""
                for a, b in stretches
            ),
        ]
        for name, each in values.items()
    ]
    fresh = perplexity(list(losses(Reader(patched(model, 512)), ids[46 * width :])))
    table = pages.markdown(["Perplexity on tokens", *(f"{a * 2}-{b * 2}k" for a, b in stretches)], rows)
    text = (
        f"{table}\n\nRead as a new text, the last stretch gives {fresh:.1f}. The process's peak memory was "
        f"{memory[0]:,} MiB after {5 * width:,} tokens and {memory[1]:,} MiB after {count * width:,}."
    )
    return {"curves": curves, "peak_mib": memory, "last_stretch_alone": fresh}, text


def gpt2(path: Path) -> tuple[Any, str]:
    model, _, ids = load("openai-community/gpt2", path, 20 * 1024 + 1)
    results = []
    for window in (256, 512):
        reader, figures = Reader(patched(model, window)), {"window": window}
        for name, texts in (("fresh", [ids[a : a + 1025] for a in range(0, len(ids) - 1, 1024)]), ("stream", [ids])):
            start = time.process_time()
            values = [loss for text in texts for loss in losses(reader, text)]
            figures |= {name: perplexity(values), f"{name}_seconds": round(time.process_time() - start, 1)}
            figures[f"{name}_past_window"] = perplexity([x for i, x in enumerate(values) if i % 1024 >= window])
        results.append(figures)
    rows = [
        [str(r["window"]), *(f"{r['stream' + k]} / {r['fresh' + k]}" for k in ("", "_past_window"))]
        + [f"{r['stream_seconds'] / r['fresh_seconds']:.2f}x"]
        for r in results
    ]
    header = [
        "Window",
        "Perplexity, stream / fresh segments",
        "On tokens with a whole window in both",
        "Cost of a token",
    ]
    return results, pages.markdown(header, rows)


@torch.no_grad()
def pinned(path: Path) -> tuple[Any, str]:
    model, tokenizer, ids = load("HuggingFaceTB/SmolLM2-135M-Instruct", path, 100_000)
    model, rng, results = patched(model.to(torch.bfloat16), 64), random.Random(0), []
    for distance in (1_000, 100_000):
        hits: dict[str, list[bool]] = {"pinned": [], "not pinned": []}
        for place in rng.sample(PLACES, 20):
            cue, value = encode(tokenizer, f" The locker number in {place} is"), str(rng.randrange(10**4, 10**5))
            needle, start = cue + encode(tokenizer, f" {value}."), rng.randrange(len(ids))
            prose = (ids[start:] + ids + ids)[: 200 + distance]
            prompt = torch.tensor([prose[:200] + needle + prose[200:] + cue])
            mask = torch.zeros_like(prompt).index_fill(1, torch.arange(len(needle)) + 200, 1)
            for name, pins in (("pinned", mask), ("not pinned", None)):
                out = model.generate(prompt, global_attention_mask=pins, max_new_tokens=6, do_sample=False)
                hits[name].append(value in tokenizer.decode(out[0, prompt.shape[1] :]))
        results.append({"distance": distance, **{name: sum(each) for name, each in hits.items()}})
    rows = [[f"{r['distance']:,}", f"{r['pinned']} of 20", f"{r['not pinned']} of 20"] for r in results]
    return results, pages.markdown(["Tokens since the needle", "Recalled when pinned", "When not"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (stream, gpt2, pinned)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", type=Path, help="one long text, such as War and Peace")
    arguments = parser.parse_args()
    results, table = parts[arguments.part](arguments.text)
    (pages.RESULTS / f"streams-{arguments.part}.json").write_text(json.dumps(results, indent=1) + "\n")
    pages.fill("streams.md", arguments.part, table)
    print(table)


if __name__ == "__main__":
    main()
