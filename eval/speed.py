"""Time hf_swa beside its peers in one process, and write all results and the docs' table of the main ones."""

import argparse
import json
from importlib.metadata import version
from typing import Any

import torch
from transformers.utils import logging

from hf_swa.planning.machine import describe

from . import cases, pages, timing

BYTES = ("KV cache", "memory")


def show(figure: str, value: float) -> str:
    if figure in BYTES:
        return f"{value / 2**20:,.0f} MiB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def rows_of(case: cases.Case) -> list[dict[str, Any]]:
    """For each figure, ours against the best peer."""
    measured = timing.compare(case.trials, case.repeats, case.warm_up)
    ours, rows = measured.pop("hf_swa"), []
    for figure in (figure for figure in case.figures if figure in ours):
        peers = {name: values[figure] for name, values in measured.items()}
        rows.append(
            {
                "case": case.name,
                "figure": figure,
                "ours": ours[figure],
                "peer": min(peers, key=peers.get),
                "peers": peers,
                "shown": figure in case.shown,
            }
        )
    return rows


def cells(row: dict[str, Any]) -> list[str]:
    figure, best = row["figure"], row["peers"][row["peer"]]
    ratio = "" if figure == "set-up" else f"{best / row['ours']:.2f}x"
    return [
        figure[0].upper() + figure[1:],
        row["case"],
        show(figure, row["ours"]),
        show(figure, best),
        row["peer"],
        ratio,
    ]


def publish(suite: str, results: dict[str, Any]) -> None:
    (pages.RESULTS / f"speed-{suite}.json").write_text(json.dumps(results, indent=1) + "\n")
    order = list(dict.fromkeys(row["figure"] for row in results["rows"]))
    rows = sorted((row for row in results["rows"] if row["shown"]), key=lambda row: order.index(row["figure"]))
    table = pages.markdown(["Figure", "Input", "hf_swa", "Best peer", "Peer", "Ratio"], [cells(row) for row in rows])
    pages.fill("speed.md", suite, f"{results['environment']}\n\n{table}")


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["cpu", "gpu"])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--only", help="run just the cases whose name or figure has this text, and write nothing")
    parser.add_argument(
        "--tiny", action="store_true", help="tiny models on the CPU, to test this script; writes nothing"
    )
    arguments = parser.parse_args(argv)
    logging.set_verbosity_error()
    device, rows = "cuda" if arguments.suite == "gpu" and not arguments.tiny else "cpu", []
    for case in getattr(cases, arguments.suite)(cases.Bench(device, arguments.backend, arguments.tiny)):
        if not arguments.only or arguments.only in f"{case.name} {case.figures}":
            for row in rows_of(case):
                rows.append(row)
                print(" | ".join(cells(row)), flush=True)
    if not (arguments.only or arguments.tiny):
        libraries = f"torch {version('torch')}, Transformers {version('transformers')}"
        environment = f"{describe(torch.device(device))}; {libraries}; back end `{arguments.backend}`."
        publish(
            arguments.suite + "-triton" * (arguments.backend == "triton"), {"environment": environment, "rows": rows}
        )
    return rows


if __name__ == "__main__":
    main()
