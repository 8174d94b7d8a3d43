"""`convert --keep` against one `convert` in time, and against a sweep of its candidates in bytes."""

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any

import hf_swa
from hf_swa.commands.eval_spec import EvalSpec
from hf_swa.commands.job import Job
from hf_swa.commands.search import SearchSpec
from hf_swa.evaluation.keeping import name_of
from hf_swa.evaluation.results import read_results


def timed(model: str, out: Path, **options: Any) -> dict[str, float]:
    if out.exists():
        raise SystemExit(f"{out} exists, and a resumed run cannot be timed")
    clocks = {"seconds": time.perf_counter, "cpu_seconds": time.process_time}
    starts = {name: clock() for name, clock in clocks.items()}
    with contextlib.suppress(hf_swa.QualityError):
        hf_swa.convert(model, out=out, **options)
    return {name: round(clock() - starts[name], 1) for name, clock in clocks.items()}


def search(model: str, out: Path, options: dict[str, Any], _: argparse.Namespace) -> dict[str, Any]:
    times, record = timed(model, out / "search", **options), read_results(out / "search")["search"]
    finalists = sum(each["trained"] for each in record["candidates"])
    counts = {"screened": len(record["candidates"]) - finalists, "finalists": finalists}
    return times | counts | {"whole_bytes": record["whole_bytes"], "confirmations": record["confirmations"]}


def convert(model: str, out: Path, options: dict[str, Any], _: argparse.Namespace) -> dict[str, Any]:
    """With the winner's window and bits and a quarter of the heads, at the same lengths, on all of the prompts."""
    results = read_results(out / "search")
    shape = {"window": results["pattern"]["window"], "kv_dtype": results["pattern"]["kv_dtype"]}
    rest = {name: value for name, value in options.items() if name not in ("keep", "kv_length")}
    return timed(model, out / "convert", **rest | shape | {"lengths": results["settings"]["lengths"]}) | shape


def sweep(model: str, out: Path, options: dict[str, Any], given: argparse.Namespace) -> dict[str, Any]:
    """Measures every candidate that is smaller than the search's first choice, on the search's own data.

    Unless they are all trained, the search is run without training too.
    """
    job = Job("convert", out / "search", model, options)
    spec = SearchSpec(job, job.space, EvalSpec(job, job.source))
    with job.running():
        found, keep = spec.start(), options["keep"]
        found.finalists *= given.trained
        chosen, screened = next(found.smallest(keep)), len(found.known)
        every = dict.fromkeys(each for ladder in found.ladders for each in ladder)
        smaller = [each for each in every if given.floor * chosen.bytes <= each.bytes < chosen.bytes]
        smaller += [each._replace(trained=True) for each in smaller if given.trained]
        passing = [each for each in smaller if found.failing(each, found.kept, keep) is None]
    best = min([chosen, *passing], key=lambda each: each.bytes)
    counts = {"candidates": len(every), "screened": screened, "swept": len(smaller), "passing": len(passing)}
    names = {key: name_of(spec.about(each)) for key, each in (("search", chosen), ("sweep", best))}
    sizes = {"search_bytes": chosen.bytes, "sweep_bytes": best.bytes, "ratio": round(chosen.bytes / best.bytes, 4)}
    return {"trained": given.trained, "floor": given.floor} | counts | names | sizes


PARTS = {"search": search, "convert": convert, "sweep": sweep}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs and for figures.json")
    parser.add_argument("--options", type=json.loads, required=True, help='of convert, as {"keep": 0.9, ...}')
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the others need search")
    parser.add_argument("--trained", action="store_true", help="train every candidate of the sweep")
    parser.add_argument("--floor", type=float, default=0, help="sweep only down to this share of the search's bytes")
    given = parser.parse_args(argv)
    path = given.out / "figures.json"
    figures = json.loads(path.read_text()) if path.exists() else {"model": given.model, "options": given.options}
    for part in given.parts:
        figures[part] = PARTS[part](given.model, given.out, given.options, given)
        path.write_text(json.dumps(figures, indent=1) + "\n")
    return figures


if __name__ == "__main__":
    print(json.dumps(main(), indent=1))
