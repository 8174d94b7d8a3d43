"""Time the needle grid beside one plain forward for each question, and write the table in docs/evaluation.md."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_swa.commands.eval_spec import design_of
from hf_swa.commands.options import Options
from hf_swa.data.prompts import encode
from hf_swa.data.tasks import TASKS
from hf_swa.evaluation.grid import Grid
from hf_swa.evaluation.reading import Reader
from hf_swa.evaluation.scoring import answer_logits
from hf_swa.planning.machine import describe

from . import pages, timing

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def seconds(model: Any, questions: list[Any]) -> tuple[float, float]:
    reader, start = Reader(model), timing.now()
    shared, middle = dict(answer_logits(reader, questions)), timing.now()
    for index, (_, prompt, answer, *_) in enumerate(questions):
        logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0]
        timing.check_agreement(shared[index], logits[-len(answer) - 1 : -1])
    return middle - start, timing.now() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="bfloat16")
    prose = encode(tokenizer, parser.parse_args().text.read_text(encoding="utf-8")[:100_000])
    grid = Grid(tokenizer, design_of(Options(), tokenizer, 128, []), True, 0, 256)
    seconds(model, grid.questions("multikey", 256, 1, prose))
    lengths = (256, 1024, 3000)
    # Sample 1 has no controls, which share the most.
    times = {
        task: {n: seconds(model, questions) for n in lengths if (questions := grid.questions(task, n, 1, prose))}
        for task in TASKS
    }
    (pages.RESULTS / "needles.json").write_text(json.dumps(times, indent=1) + "\n")
    times["all"] = {n: [sum(each[n][i] for each in times.values() if n in each) for i in (0, 1)] for n in lengths}
    rows = [
        [f"{n:,}", *(f"{each[n][1] / each[n][0]:.1f}x" if n in each else "" for each in times.values())]
        for n in lengths
    ]
    table = pages.markdown(["Tokens", *times], rows)
    pages.fill("evaluation.md", "speed", f"{describe(model.device)}:\n\n{table}")
    print(table)


if __name__ == "__main__":
    main()
