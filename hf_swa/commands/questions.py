"""From the options to the needle grid's design."""

from typing import Any

from ..data.files import Data
from ..data.prompts import encode
from ..data.tasks import PEOPLE, TASKS, Case, Design, whole_words
from ..errors import InputError
from .options import Options, refuse_unknown

MOST_CASES, MOST_CHARACTERS = 100_000, 2**30
COLUMNS = (("document", "context", "text"), ("question",), ("answer",))
LIMITS = {"depths": len(PEOPLE), "distractors": 1000, "hops": 64}


def read_cases(path: str) -> list[Case]:
    cases, total = [], 0
    for where, cells in Data(path).table(COLUMNS, MOST_CHARACTERS):
        if any(cells) and not all(cells):
            raise InputError(f"{where} has no {COLUMNS[cells.index('')][0]}")
        cases += [Case(*cells)] if all(cells) else []
        if len(cases) > MOST_CASES or (total := total + sum(map(len, cells))) > MOST_CHARACTERS:
            raise InputError(f"{path} has more than {MOST_CASES:,} questions or {MOST_CHARACTERS:,} characters")
    if not cases:
        raise InputError(f"{path} is empty: it holds no questions")
    return cases


def design_of(options: Options, tokenizer: Any, window: int, documents: list[Case]) -> Design:
    for name, most in LIMITS.items():
        if (getattr(options, name) or 0) > most:
            raise InputError(f"{name} must be at most {most}, got {getattr(options, name)}")
    own = [(text or "").strip() for text in (options.needle, options.question, options.answer)]
    if (options.needle, options.question, options.answer) != (None,) * 3 and not all(own):
        raise InputError("give needle, question and answer together, none of them empty")
    least = max(len(encode(tokenizer, line)) for line in (" VAR QZXJV = VAR QZXJV.", " Bruno walked to the bathroom."))
    if (options.hop_distance or least) < least:
        raise InputError(f"hop_distance must be at least {least}, the tokens of one statement")
    count = options.depths or 5
    return Design(
        depths=tuple(round(index / (count - 1), 4) for index in range(count)),
        distractors=4 if options.distractors is None else options.distractors,
        hops=options.hops or 2,
        hop_distance=options.hop_distance,
        window=window,
        words=whole_words(list(tokenizer.get_vocab())),
        needle=Case(*own) if all(own) else None,
        documents=documents,
    )


def task_names(options: Options, design: Design, command: str) -> list[str]:
    """The user's own tasks come first, and so give the headline."""
    own = ["needle"] * bool(design.needle) + ["documents"] * bool(design.documents)
    names = [name.lower().replace("_", "-") for name in options.needle_tasks or []]
    refuse_unknown(names, ["all", *TASKS, *own], "there is no needle task")
    if "all" in names or not (names or own or command == "convert"):
        names = list(TASKS)
    return list(dict.fromkeys(own + (names or ["multikey"])))
