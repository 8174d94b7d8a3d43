"""Counting what was read and what was left out, to tell the user."""

from collections import Counter


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Tally:
    def __init__(self) -> None:
        self.files: list[str] = []
        self.rows = 0
        self.notes: Counter[tuple[str, str]] = Counter()
        self.first: dict[tuple[str, str], str] = {}

    def note(self, noun: str, what: str, where: str) -> None:
        """As ("row", "left out: empty", "row 3 of a.csv")."""
        self.notes[noun, what] += 1
        self.first.setdefault((noun, what), where)

    def heading(self, name: str) -> str:
        files = ", ".join(self.files[:3]) + f" and {len(self.files) - 3:,} more" * (len(self.files) > 3)
        return f"Read {counted(self.rows, 'row')} of {name}" + f" ({files})" * (not name.endswith(files))

    def details(self) -> str:
        return "".join(
            f"\n  {counted(count, noun)} {what} ({'first: ' * (count > 1)}{self.first[noun, what]})"
            for (noun, what), count in self.notes.items()
        )
