"""Reading the user's own questions."""

from ..errors import InputError
from .files import Data
from .tasks import Case

MOST_CASES, MOST_CHARACTERS = 100_000, 2**30
COLUMNS = (("document", "context", "text"), ("question",), ("answer",))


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
