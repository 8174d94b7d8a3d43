"""The options that the commands share. Each field is a flag, a keyword of the Python functions, and a recipe key."""

import contextlib
import difflib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from ..adapt.effort import DEFAULT_EFFORT, EFFORTS
from ..errors import InputError
from ..spec.pattern import Pattern, indices, share, whole_number
from ..spec.text import read_size

ALL = ("convert", "calibrate", "patch", "train", "eval")
PATTERNED = (*ALL, "inspect")
TRAINING = ("convert", "train")
EVALUATING = ("convert", "eval")
JUDGING = (*EVALUATING, "report")
NEEDLE_TASKS = (
    "single, multikey, multivalue, multiquery, multihop, common-words, frequent-words, key-value, reasoning, or all"
)
AUTO = "(default: by --effort)"
LARGEST = 2**31 - 1


def _option(
    commands: tuple[str, ...], kind: Any, text: str, default: Any = None, least: int = 1, most: int = LARGEST
) -> Any:
    """`kind` is a name, or a tuple of the words allowed."""
    about = {"commands": commands, "kind": kind, "help": text, "least": least, "most": most}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Options:
    window: int | None = _option(PATTERNED, "int", "tokens that a windowed head sees, the current one included")
    sinks: int | None = _option(PATTERNED, "int", "first tokens that every head also sees (default: 4)", least=0)
    full: float | None = _option(
        PATTERNED, "share", "share of KV heads to keep full (default: 0.25 for convert, calibrate)"
    )
    kv_budget: str | None = _option(
        PATTERNED, "size", "instead of --full: the cache at --kv-length, as 2GiB or a share"
    )
    kv_length: int | None = _option(PATTERNED, "int", "the length at which --kv-budget holds")
    full_layers: list[int] | None = _option(PATTERNED, "ints", "instead of --full: layers that keep full attention")
    pattern: Any = _option(PATTERNED, "str", "a pattern.json, instead of the options above")
    unit: str = _option(PATTERNED, ("head", "layer"), "what calibration chooses (default: head)", "head")
    scores: str | None = _option(PATTERNED, "str", "the scores.json of an earlier calibration, so that none is run")
    effort: str = _option(ALL, tuple(EFFORTS), f"how much work to do (default: {DEFAULT_EFFORT})", DEFAULT_EFFORT)
    calibration_steps: int | None = _option(ALL, "int", AUTO)
    length: int | None = _option(("inspect",), "int", "tokens of text (default: the advertised context)")

    data: str | None = _option(ALL, "str", "a file, a folder or a Hub dataset (default: the model's own samples)")
    column: str | None = _option(ALL, "str", "the column of --data to read (default: by its layout)")
    data_config: str | None = _option(ALL, "str", "the Hub dataset's configuration")
    data_split: str = _option(ALL, "str", "the Hub dataset's split (default: train)", "train")

    objective: str = _option(TRAINING, ("distill", "lm", "chat"), "what to train for (default: distill)", "distill")
    steps: int | None = _option(TRAINING, "int", f"LoRA steps; 0 skips training {AUTO}", least=0)
    train_length: int | None = _option(TRAINING, "int", "tokens in a training sample (default: 4 to 8 windows)")
    batch_size: int | None = _option(
        TRAINING, "int", "samples in a step, over all processes (default: one each)", most=2**16
    )
    learning_rate: float = _option(TRAINING, "rate", "default: 1e-3", 1e-3)
    lora_rank: int = _option(TRAINING, "int", "default: 16", 16)
    lora_targets: list[str] | None = _option(TRAINING, "strs", "modules to adapt (default: attention's projections)")
    gradient_checkpointing: bool | None = _option(TRAINING, "bool", "default: only where memory is short")
    save_steps: int = _option(TRAINING, "int", "steps between checkpoints (default: 20)", 20)

    lengths: list[int] | None = _option(EVALUATING, "ints", "lengths of the needle grid (default: 2 to 16 windows)")
    samples: int | None = _option(EVALUATING, "int", f"questions in each cell of the grid {AUTO}")
    needle_tasks: list[str] | None = _option(EVALUATING, "strs", f"{NEEDLE_TASKS} (default: all; convert: multikey)")
    depths: int | None = _option(EVALUATING, "int", "depths in the grid, evenly spread (default: 5)", least=5)
    distractors: int | None = _option(EVALUATING, "int", "near-duplicates of the needles (default: 4)", least=0)
    hops: int | None = _option(EVALUATING, "int", "links in a multihop chain (default: 2)")
    hop_distance: int | None = _option(EVALUATING, "int", "tokens from one link to the next (default: half a window)")
    needle: str | None = _option(EVALUATING, "text", "a text of your own to hide")
    question: str | None = _option(EVALUATING, "text", "what to ask about --needle")
    answer: str | None = _option(EVALUATING, "text", "the right answer to --question")
    questions: str | None = _option(EVALUATING, "str", "a file with the columns document, question and answer")
    stream_length: int | None = _option(EVALUATING, "int", "tokens of --data for the perplexity by position")
    apply_chat_template: bool | None = _option(
        EVALUATING, "bool", "default: in the grid for a chat model; not in lm-eval"
    )
    threshold: float | str | None = _option(
        JUDGING, "threshold", "of the effective context: a share, or ruler (default: 0.9)"
    )
    fail_under: float | None = _option(
        JUDGING, "share", "exit with 1 if a task keeps less of its accuracy, or your own is not shown to keep it"
    )
    base: str | None = _option(("eval",), "str", "the unpatched model to compare a checkpoint with")
    variants: list[Any] | None = _option(("eval",), "variants", "more checkpoints, pattern files or windows to compare")

    tasks: list[str] | None = _option(EVALUATING, "strs", "lm-eval tasks to run before and after")
    include_path: str | None = _option(EVALUATING, "str", "a folder of your own lm-eval tasks")
    limit: int | None = _option(EVALUATING, "int", "samples of each lm-eval task (default: all)")
    num_fewshot: int | None = _option(EVALUATING, "int", "few-shot examples for lm-eval", least=0)
    fewshot_as_multiturn: bool | None = _option(EVALUATING, "bool", "give lm-eval's examples as chat turns")
    system_instruction: str | None = _option(EVALUATING, "text", "a system prompt for lm-eval")
    task_metadata: dict[str, Any] | None = _option(EVALUATING, "json", 'for lm-eval, as {"max_seq_lengths": [4096]}')
    task_batch_size: int | None = _option(EVALUATING, "int", "lm-eval's batch size (default: 1)")
    max_length: int | None = _option(
        EVALUATING, "int", "lm-eval's limit on a sample (default: 8192 or the grid's longest)"
    )

    seed: int = _option(ALL, "int", "default: 0", 0, least=0)
    device: str | None = _option((*ALL, "export"), "str", "default: cuda if there is one, else cpu")
    dtype: str | None = _option(ALL, ("float32", "bfloat16"), "to compute in (default: by weights and hardware)")
    load_in_4bit: bool = _option(ALL, "bool", "compute on 4-bit weights; in training, QLoRA", False)
    max_memory: int | None = _option(ALL, "bytes", "of the device, to plan for, as 20GiB (default: what is free)")

    @classmethod
    def of(cls, command: str, given: dict[str, Any]) -> "Options":
        known = {option.name: option.metadata for option in fields(cls) if command in option.metadata["commands"]}
        refuse_unknown(given, known, f"{command} has no option")
        return cls(**{name: _clean(name, value, known[name]) for name, value in given.items() if value is not None})


# These change how a job runs or ends, and none of its results.
ONLY_MEANS = {"device", "max_memory", "gradient_checkpointing", "save_steps", "fail_under"}
# A folder is evaluated again when these change, and its model is kept.
ONLY_EVALUATION = {option.name for option in fields(Options) if set(option.metadata["commands"]) <= set(JUDGING)}


def refuse_unknown(names: Iterable[Any], known: Iterable[str], complaint: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.4)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are: {', '.join(known)}"
            raise InputError(f"{complaint} {name!r}; {hint}")


def _clean(name: str, value: Any, about: Any) -> Any:
    match kind := about["kind"]:
        case "int":
            if (number := whole_number(name, value, about["least"])) <= about["most"]:
                return number
            expected = f"at most {about['most']:,}"
        case "bytes":
            if count := read_size(value):
                return int(count)
            expected = "a size such as 20GiB"
        case "share":
            return share(name, value)
        case "threshold":
            with contextlib.suppress(TypeError, ValueError):
                if str(value).lower() == "ruler" or 0 < float(value) <= 1:
                    return "ruler" if str(value).lower() == "ruler" else float(value)
            expected = "a share above 0 and up to 1, or ruler"
        case "json":
            with contextlib.suppress(TypeError, ValueError):
                if isinstance(found := json.loads(value if isinstance(value, str) else json.dumps(value)), dict):
                    return found
            expected = "a JSON object"
        case "variants":
            return list(value) if isinstance(value, list | tuple) else [value]
        case "size" | "text":
            return str(value)
        case "rate":
            with contextlib.suppress(TypeError, ValueError):  # YAML reads 1e-4 as text
                if 0 < float(value) <= 1e30:  # the optimizer computes in float32
                    return float(value)
            expected = "a positive number, at most 1e30"
        case "ints" | "strs":
            parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            items = [item.strip() for part in parts for item in str(part).split(",") if item.strip()]
            return items if kind == "strs" else list(indices(name, [int(x) if x.isdecimal() else x for x in items]))
        case "bool":
            if isinstance(value, bool):
                return value
            expected = "true or false"
        case "str":
            if isinstance(value, str | os.PathLike):
                return os.fspath(value)
            if name == "pattern" and isinstance(value, Pattern):
                return value
            expected = "a name or a path"
        case _:
            if (word := str(value).lower().removeprefix("torch.")) in kind:
                return word
            expected = " or ".join(kind)
    raise InputError(f"{name} must be {expected}, got {value!r}")
