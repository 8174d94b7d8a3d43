"""One self-contained HTML page, drawn from the results alone."""

import base64
from importlib.resources import files

import jinja2

from . import figures, summary


def report_files(results: summary.Results) -> dict[str, bytes]:
    """`report.html`, and its pictures as files for the model card."""
    pictures = {"needles.png": figures.needle_maps(results), "heads.png": figures.head_map(results)}
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        results=results,
        verdict=summary.verdict(results),
        table=summary.table(results),
        settings=results["settings"] | results["environment"],
        pictures={name: base64.b64encode(data).decode() for name, data in pictures.items()},
    )
    return {**pictures, "report.html": page.encode()}
