"""Reading the user's own questions."""

import itertools

from ..console import say
from ..errors import InputError
from .files import Data, Row, is_blank
from .layouts import clean
from .tally import Tally, counted
from .tasks import Case

MOST_CASES, MOST_CHARACTERS = 100_000, 2**30
COLUMNS = (("document", "context", "text"), ("question",), ("answer",))


def read_cases(path: str) -> list[Case]:
    cases, total, tally = [], 0, Tally()
    for row in Data(path).rows(itertools.chain(*COLUMNS), 0, tally):
        if all(map(is_blank, row.value.values() if isinstance(row.value, dict) else [row.value])):
            tally.note("row", "left out: empty", row.where)
            continue
        cases.append(Case(*(_text(row, names) for names in COLUMNS)))
        if len(cases) > MOST_CASES or (total := total + sum(map(len, cases[-1]))) > MOST_CHARACTERS:
            raise InputError(f"{path} has more than {MOST_CASES:,} questions or {MOST_CHARACTERS:,} characters")
    if not cases:
        raise InputError(f"{path} is empty: it holds no questions{tally.details()}")
    say(f"{tally.heading(path)}: {counted(len(cases), 'question')}.{tally.details()}")
    return cases


def _text(row: Row, names: tuple[str, ...]) -> str:
    if (value := row.cell(*names)) is None:
        columns = list(row.value)[:20] if isinstance(row.value, dict) else []
        raise InputError(f"{row.where} has no {' or '.join(names)}; its columns are {columns}")
    if not isinstance(value, str | int | float):
        raise InputError(f"{row.where} must hold plain text as its {names[0]}")
    return clean(str(value))
