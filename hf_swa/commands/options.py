"""The options that the commands share. Each field is a flag, a keyword of the Python functions, and a recipe key."""

import difflib
import json
import os
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StrictBool, ValidationError, WrapValidator

from ..errors import InputError
from ..planning.effort import DEFAULT_EFFORT, EffortLevel
from ..spec.pattern import Pattern
from ..spec.sizes import read_size

ALL = ("convert", "calibrate", "patch", "train", "eval")
PATTERNED = (*ALL, "inspect")
TRAINING = ("convert", "train")
EVALUATING = ("convert", "eval")
SERVING = ("inspect", "convert")
JUDGING = (*EVALUATING, "report")
NEEDLE_TASKS = (
    "single, multikey, multivalue, multiquery, multihop, common-words, frequent-words, key-value, reasoning, copy, "
    "many-shot, or all"
)
AUTO = "(default: by --effort)"


def _must_be(expected: str, read: Callable[[Any], Any] = lambda value: value) -> WrapValidator:
    """Passes `read(value)` on to pydantic. Whatever is wrong with it, the error says what is expected."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(read(value))
        except (TypeError, ValueError):
            raise ValueError(expected) from None

    return WrapValidator(check)


def _number(value: Any) -> Any:
    return None if isinstance(value, bool) else value  # YAML reads `yes` as True, which pydantic would take for 1


def _word(value: Any) -> str:
    return str(value).lower().removeprefix("torch.")


def _items(value: Any) -> list[str]:
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [item.strip() for part in parts for item in str(part).split(",") if item.strip()]


def _json(value: Any) -> Any:
    return json.loads(value if isinstance(value, str) else json.dumps(value))


# The text in each is what `--help` calls its value.
Whole = Annotated[int, "N", Field(le=2**31 - 1), BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1)]
Index = Annotated[Whole, Field(ge=0)]
Indices = Annotated[list[Index], BeforeValidator(_items), AfterValidator(lambda values: sorted(set(values)))]
Share = Annotated[float, "SHARE", Field(ge=0, le=1), _must_be("a share from 0 to 1, such as 0.25", _number)]
Kept = Annotated[float, "SHARE", Field(gt=0, le=1), _must_be("a share above 0 and up to 1, such as 0.95", _number)]
Rate = Annotated[float, "RATE", Field(gt=0, le=1e30), _must_be("a positive number, at most 1e30", _number)]
Bytes = Annotated[float, "SIZE", Field(ge=1), _must_be("a size such as 20GiB", read_size)]
Threshold = Annotated[
    Annotated[float, Field(gt=0, le=1)] | Literal["ruler"], _must_be("a share above 0 and up to 1, or ruler", _word)
]
Switch = Annotated[StrictBool, _must_be("true or false")]
Text = Annotated[str, "TEXT", BeforeValidator(str)]
Size = Annotated[Text, "SIZE"]
Name = Annotated[str, _must_be("a name or a path", os.fspath)]
Names = Annotated[list[str], "NAME", BeforeValidator(_items)]
Json = Annotated[dict[str, Any], "JSON", _must_be("a JSON object", _json)]
Patterns = Annotated[Any, _must_be("a name or a path", lambda x: x if isinstance(x, Pattern) else os.fspath(x))]
Variants = Annotated[list[Any], "VARIANT", BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
Unit = Annotated[Literal["head", "layer"], BeforeValidator(_word)]
Level = Annotated[EffortLevel, BeforeValidator(_word)]
Objective = Annotated[Literal["distill", "lm", "chat"], BeforeValidator(_word)]
Dtype = Annotated[Literal["float32", "bfloat16"], BeforeValidator(_word)]
KvDtype = Annotated[Literal["none", "fp8", "int8", "int4"], BeforeValidator(_word)]


def _option(commands: tuple[str, ...], text: str, default: Any = None, **bounds: Any) -> Any:
    return Field(default, description=text, json_schema_extra={"commands": list(commands)}, **bounds)


class Options(BaseModel, frozen=True, defer_build=True):
    window: Count | None = _option(PATTERNED, "tokens that a windowed head sees, the current one included")
    sinks: Index | None = _option(PATTERNED, "first tokens that every head also sees (default: 4)")
    full: Share | None = _option(PATTERNED, "share of KV heads to keep full (default: 0.25 for convert, calibrate)")
    kv_budget: Size | None = _option(PATTERNED, "instead of --full: the cache at --kv-length, as 2GiB or a share")
    keep: Kept | None = _option(("convert",), "instead of --full: find the smallest cache that keeps this share")
    kv_length: Count | None = _option(PATTERNED, "the length at which --kv-budget or --keep holds")
    kv_dtype: KvDtype | None = _option(
        PATTERNED, "round the full heads' keys and values (default: none, or chosen with the heads by --kv-budget)"
    )
    full_layers: Indices | None = _option(PATTERNED, "instead of --full: layers that keep full attention")
    pattern: Patterns = _option(PATTERNED, "a pattern.json, instead of the options above")
    unit: Unit = _option(PATTERNED, "what calibration chooses (default: head)", "head")
    scores: Name | None = _option(
        PATTERNED, "a scores.json, or DuoAttention's or PruLong's .tsv: no calibration is run"
    )
    effort: Level = _option(ALL, f"how much work to do (default: {DEFAULT_EFFORT})", DEFAULT_EFFORT)
    calibration_steps: Count | None = _option(ALL, AUTO)
    length: Count | None = _option(("inspect",), "tokens of text (default: the advertised context)")
    card_memory: Bytes | None = _option(SERVING, "of one card, for the requests that vLLM holds (convert: 80GiB)")
    ranks: Count | None = _option(SERVING, "tensor-parallel ranks (default: 1)")

    data: Name | None = _option(
        ALL, "a file, a folder or a Hub dataset (default: own samples; Python's docs to evaluate)"
    )
    column: Name | None = _option(ALL, "the column of --data or --prompts to read (default: by its layout)")
    data_config: Name | None = _option(ALL, "the Hub dataset's configuration")
    data_split: Name = _option(ALL, "the Hub dataset's split (default: train)", "train")

    objective: Objective = _option(TRAINING, "what to train for (default: distill)", "distill")
    steps: Index | None = _option(TRAINING, f"LoRA steps; 0 skips training {AUTO}")
    train_length: Count | None = _option(TRAINING, "tokens in a training sample (default: 4 to 8 windows)")
    batch_size: Count | None = _option(TRAINING, "samples in a step, over all processes (default: one each)", le=2**16)
    learning_rate: Rate = _option(TRAINING, "default: 1e-3", 1e-3)
    lora_rank: Count = _option(TRAINING, "default: 16", 16)
    lora_targets: Names | None = _option(TRAINING, "modules to adapt (default: attention's projections)")
    gradient_checkpointing: Switch | None = _option(TRAINING, "default: only where memory is short")
    save_steps: Count = _option(TRAINING, "steps between checkpoints (default: 20)", 20)

    lengths: Indices | None = _option(EVALUATING, "lengths of the needle grid (default: 2 to 16 windows)")
    samples: Count | None = _option(EVALUATING, f"questions in each cell of the grid {AUTO}")
    needle_tasks: Names | None = _option(
        EVALUATING, f"{NEEDLE_TASKS} (default: all; convert: multikey, and spot checks)"
    )
    depths: Whole | None = _option(EVALUATING, "depths in the grid, evenly spread (default: 5)", ge=5, le=12)
    distractors: Index | None = _option(EVALUATING, "near-duplicates of the needles (default: 4)", le=1000)
    hops: Count | None = _option(EVALUATING, "links in a multihop chain (default: 2)", le=64)
    hop_distance: Count | None = _option(EVALUATING, "tokens from one link to the next (default: half a window)")
    needle: Text | None = _option(EVALUATING, "a text of your own to hide")
    question: Text | None = _option(EVALUATING, "what to ask about --needle")
    answer: Text | None = _option(EVALUATING, "the right answer to --question")
    questions: Name | None = _option(EVALUATING, "a file with the columns document, question and answer")
    prompts: Name | None = _option(EVALUATING, "your own prompts to compare the models on, in any format of --data")
    max_new_tokens: Count | None = _option(EVALUATING, "of a greedy reply to one of --prompts (default: 64)")
    max_prompts: Count | None = _option(EVALUATING, "of more --prompts, this many are drawn (default: 100)")
    rivals: Switch | None = _option(
        EVALUATING, "also measure the original with a plain 8-bit and 4-bit cache (default)"
    )
    stream_length: Count | None = _option(EVALUATING, "tokens of --data for the perplexity by position")
    apply_chat_template: Switch | None = _option(EVALUATING, "default: in the grid for a chat model; not in lm-eval")
    threshold: Threshold | None = _option(JUDGING, "of the effective context: a share, or ruler (default: 0.9)")
    fail_under: Share | None = _option(
        JUDGING, "exit with 1 if a task keeps less of its accuracy, or your own is not shown to keep it"
    )
    base: Name | None = _option(("eval",), "the unpatched model to compare a checkpoint with")
    variants: Variants | None = _option(("eval",), "more checkpoints, pattern files or windows to compare")

    tasks: Names | None = _option(EVALUATING, "lm-eval tasks to run before and after")
    include_path: Name | None = _option(EVALUATING, "a folder of your own lm-eval tasks")
    limit: Count | None = _option(EVALUATING, "samples of each lm-eval task (default: all)")
    num_fewshot: Index | None = _option(EVALUATING, "few-shot examples for lm-eval")
    fewshot_as_multiturn: Switch | None = _option(EVALUATING, "give lm-eval's examples as chat turns")
    system_instruction: Text | None = _option(EVALUATING, "a system prompt for lm-eval")
    task_metadata: Json | None = _option(EVALUATING, 'for lm-eval, as {"max_seq_lengths": [4096]}')
    task_batch_size: Count | None = _option(EVALUATING, "lm-eval's batch size (default: 1)")
    max_length: Count | None = _option(EVALUATING, "lm-eval's limit on a sample (default: 8192 or the grid's longest)")

    seed: Index = _option(ALL, "default: 0", 0)
    device: Name | None = _option((*ALL, "export"), "default: cuda if there is one, else cpu")
    dtype: Dtype | None = _option(ALL, "to compute in (default: by weights and hardware)")
    load_in_4bit: Switch = _option(ALL, "compute on 4-bit weights; in training, QLoRA", False)
    max_memory: Bytes | None = _option(ALL, "of the device, to plan for, as 20GiB (default: what is free)")

    @classmethod
    def of(cls, command: str, given: dict[str, Any]) -> Self:
        refuse_unknown(given, names_for(command), f"{command} has no option")
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as errors:
            name, expected = str((error := errors.errors()[0])["loc"][0]), _expected(error.get("ctx", {}))
            raise InputError(f"{name} must be {expected}, got {given[name]!r}") from None


def _expected(broken: dict[str, Any]) -> str:
    """From pydantic's account of the rule that a value broke."""
    forms = {"error": "{}", "expected": "{}", "ge": "at least {:,}", "le": "at most {:,}"}
    return next((form.format(broken[rule]) for rule, form in forms.items() if rule in broken), "a whole number")


def names_for(*commands: str) -> list[str]:
    """The options that any of these commands takes."""
    fields: dict[str, Any] = Options.model_fields
    return [name for name, field in fields.items() if set(commands) & set(field.json_schema_extra["commands"])]


# These change how a job runs or ends, and none of its results.
ONLY_MEANS = {"device", "max_memory", "gradient_checkpointing", "save_steps", "fail_under"}
# The report is written again when these change, from the same measurements.
ONLY_REPORT = {"threshold", "card_memory", "ranks"}
# A folder is evaluated again when these change, and its model is kept.
ONLY_EVALUATION = set(names_for("eval")) - set(names_for("train")) | ONLY_REPORT


def refuse_unknown(names: Iterable[Any], known: Iterable[str], complaint: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.4)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are: {', '.join(known)}"
            raise InputError(f"{complaint} {name!r}; {hint}")
