"""Writing the benchmarks' tables into the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = Path(__file__).parent / "results"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def fill(page: str, marker: str, text: str) -> None:
    """Replace what stands between `<!-- marker -->` and the next `<!-- end -->`."""
    path = DOCS / page
    pattern = re.compile(rf"(<!-- {marker} -->\n).*?(<!-- end -->)", re.DOTALL)
    path.write_text(pattern.sub(lambda found: f"{found[1]}{text}\n{found[2]}", path.read_text("utf-8")), "utf-8")
