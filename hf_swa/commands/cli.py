"""The `hf-swa` command: argument parsing, and printing the result."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from .. import __version__
from ..errors import InputError, QualityError
from .options import ALL, TRAINING, Options, names_for
from .recipes import shipped

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each command's job, then its examples.
COMMANDS = {
    "convert": (
        "calibrate, patch, adapt with LoRA, save, and evaluate before and after",
        f"{SMALL} --window 128 --full 0.25 --out smol-swa",
        "MODEL --keep 0.95 --kv-length 32768 --prompts chats.jsonl --out smallest",
    ),
    "inspect": (
        "from the config alone: context, attended pairs, receptive field, KV bytes",
        f"{SMALL} --window 512 --length 8192",
    ),
    "calibrate": (
        "choose the KV heads that keep full attention; writes pattern.json",
        "MODEL --window 512 --out heads",
    ),
    "patch": (
        "save the model with a pattern and unchanged weights",
        "MODEL --pattern heads/pattern.json --out patched",
    ),
    "train": (
        "adapt the model to a pattern with LoRA, and save it merged",
        "smollm2-distill --steps 100 --out trained",
    ),
    "eval": (
        "measure how much context a model can use, with and without a pattern; writes report.html",
        "smol-swa --data book.txt --out report",
        "MODEL --window 512 --variants 1024 smol-swa --tasks lambada_openai --fail-under 0.9 --out report",
    ),
    "report": ("redraw the report from a results.json", "report/results.json --threshold ruler --out redrawn"),
    "export": ("write a checkpoint as a stock architecture, where that is exact", "layers-swa --out stock"),
    "publish": ("upload a checkpoint to the Hub, private unless asked", "smol-swa you/smol-swa --dry-run"),
}


def _parts(kind: Any) -> Iterator[Any]:
    """All that an annotation is made of."""
    yield get_origin(kind) or kind
    for argument in get_args(kind):
        yield from _parts(argument)


def _flag(name: str) -> dict[str, Any]:
    """How argparse collects an option. It stays text, for `Options` to check."""
    parts = list(_parts(Options.__annotations__[name]))
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    words = [part for part in parts if isinstance(part, str)]
    if Literal in parts and float not in parts:
        return {"choices": words}
    return {"metavar": words[-1] if words and words[-1].isupper() else None, "nargs": "+" if list in parts else None}


def _examples(*names: str) -> str:
    return "examples:\n" + "\n".join(f"  hf-swa {name} {line}" for name in names for line in COMMANDS[name][1:])


def build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        prog="hf-swa",
        description="Give a Transformers model sliding-window attention, and see what that costs.",
        epilog=_examples("inspect", "convert", "publish"),
        **style,
    )
    parser.add_argument("--version", action="version", version=f"hf-swa {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (text, *_) in COMMANDS.items():
        add = subparsers.add_parser(name, help=text, description=text, epilog=_examples(name), **style).add_argument
        if name in TRAINING:
            add("model", nargs="?", help="a Hub id or a folder, or a recipe")
            add("--recipe", help=f"a YAML file, or one of: {', '.join(shipped())}")
        elif name == "report":
            add("results", help="a results.json, or a folder with one")
        elif name == "publish":
            add("folder", help="a checkpoint or an adapter")
            add("repo", help="a Hub repository, as you/name")
            add("--public", action="store_true", help="let anyone see it")
            add("--dry-run", action="store_true", help="list what would be sent, and send nothing")
            add("--results", metavar="DIR", help="the folder of an `hf-swa eval`, to write the card from")
        else:
            add("model", help="a Hub id or a folder")
        if name == "inspect":
            add("--json", action="store_true", help="print JSON")
        elif name != "publish":
            add("--out", required=True, metavar="DIR", help="a new folder" + ", or one to resume" * (name in ALL))
        for option in names_for(name):
            add("--" + option.replace("_", "-"), help=Options.model_fields[option].description, **_flag(option))
    return parser


def _run(command: str, arguments: dict[str, Any]) -> str:
    """Each command's file has a `run`, which returns what to print."""
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_MININTERVAL", "60")  # for the bars of other libraries, such as a download's
    from transformers.utils import logging

    logging.disable_progress_bar()  # Transformers' own, for each load and save
    module = importlib.import_module(f".{'evaluate' if command == 'eval' else command}", __package__)
    return module.run(**arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    try:
        print(_run(arguments.pop("command"), arguments))
    except (InputError, QualityError, FloatingPointError, OSError) as error:
        if isinstance(error, QualityError):
            from ..evaluation.summary import as_text

            print(f"\n{as_text(error.results)}\n")
        print(f"hf-swa: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
            raise
        advice = "The same command resumes; with a lower --max-memory it saves memory, or names the flags that fit"
        print(f"hf-swa: error: out of memory. {advice}\n{error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nhf-swa: interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0
