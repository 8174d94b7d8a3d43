"""`report`: draw the report of a `results.json`, and judge it."""

import hashlib
from typing import Any

from ..errors import QualityError
from ..evaluation.report import report_files
from ..evaluation.results import Results, read_results, summarize
from ..evaluation.summary import as_text, shortfalls
from .options import Options
from .output import Location, OutputFolder, Record, as_json, written


def write_report(output: OutputFolder, results: Results) -> None:
    for name, content in report_files(results).items():
        output.write_once(name, content)


def check_quality(results: Results, fail_under: float | None) -> Results:
    if fail_under is not None and (found := shortfalls(results, fail_under)):
        raise QualityError("; ".join(found), results)
    return results


def report(results: Location, *, out: Location, **options: Any) -> Results:
    """Draw the report of a `results.json` again, in the new folder `out`."""
    given, data, output = Options.of("report", options), read_results(results), OutputFolder(out)
    data["settings"]["threshold"] = given.threshold or data["settings"]["threshold"]
    data["summary"] = summarize(data)
    with output.held():
        output.check(Record({"command": "report", "results": hashlib.sha256(as_json(data)).hexdigest()}, {}))
        output.write_once("results.json", as_json(data))
        write_report(output, data)
    return check_quality(data, given.fail_under)


def run(**arguments: Any) -> str:
    return written(as_text(report(**arguments)), arguments["out"])
