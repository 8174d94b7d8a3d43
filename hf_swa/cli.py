"""The `hf-swa` command: argument parsing only."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from transformers.utils import logging

from . import __version__, commands
from .commands.options import TRAINING, Options
from .commands.recipes import shipped
from .errors import InputError
from .evaluation.summary import as_text

COMMANDS: dict[str, tuple[Any, str]] = {
    "convert": (commands.convert, "calibrate, patch, adapt with LoRA, save, and evaluate before and after"),
    "calibrate": (commands.calibrate_to_folder, "choose the KV heads that keep full attention; writes pattern.json"),
    "patch": (commands.patch_to_folder, "save the model with a pattern and unchanged weights"),
    "train": (commands.train, "adapt the model to a pattern with LoRA, and save it merged"),
    "eval": (commands.evaluate, "measure the model with and without a pattern; writes report.html"),
}
KINDS: dict[str, dict[str, Any]] = {
    "int": {"type": int, "metavar": "N"},
    "share": {"type": float, "metavar": "SHARE"},
    "rate": {"type": float, "metavar": "RATE"},
    "size": {"metavar": "SIZE"},
    "str": {},
    "bool": {"action": argparse.BooleanOptionalAction},
    "ints": {"nargs": "+", "metavar": "N"},
    "strs": {"nargs": "+", "metavar": "NAME"},
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-swa",
        description="Give a Transformers model sliding-window attention, and see what that costs.",
        epilog="example: hf-swa convert HuggingFaceTB/SmolLM2-135M-Instruct --window 128 --full 0.25 --out smol-swa",
    )
    parser.add_argument("--version", action="version", version=f"hf-swa {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (_, text) in COMMANDS.items():
        command = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name in TRAINING:
            command.add_argument("model", nargs="?", help="a Hub id or a folder, or a recipe")
            command.add_argument("--recipe", help=f"a YAML file, or one of: {', '.join(shipped())}")
        else:
            command.add_argument("model", help="a Hub id or a folder")
        command.add_argument("--out", required=True, metavar="DIR", help="a new folder, or one to resume")
        for option in dataclasses.fields(Options):
            if name in option.metadata["commands"]:
                flag, kind = "--" + option.name.replace("_", "-"), option.metadata["kind"]
                command.add_argument(flag, help=option.metadata["help"], **KINDS.get(kind, {"choices": kind}))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    logging.disable_progress_bar()  # Transformers' own, for each load and save
    try:
        result = COMMANDS[arguments.pop("command")][0](**arguments)
    except (InputError, FloatingPointError, OSError) as error:
        print(f"hf-swa: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nhf-swa: interrupted; the same command resumes", file=sys.stderr)
        return 130
    if result is not None:
        print(f"\n{as_text(result) if isinstance(result, dict) else result}\n\nWritten to {arguments['out']}")
    return 0
