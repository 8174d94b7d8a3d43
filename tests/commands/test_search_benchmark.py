"""The search's benchmark runs. Nothing here judges a time."""

import json

import pytest

from eval import search

from .test_commands import without_pictures  # noqa: F401
from .test_search import QUICK


@pytest.mark.usefixtures("without_pictures")
def test_it_times_both_commands_and_sweeps_what_is_smaller(saved_model, text_file, tmp_path):
    options = QUICK | {"data": str(text_file), "keep": 0.99, "window": 16, "steps": 0, "needle_tasks": "multikey"}
    figures = search.main([str(saved_model()), "--out", str(tmp_path), "--options", json.dumps(options)])
    sweep, first = figures["sweep"], figures["search"]["confirmations"][0]
    assert figures["search"]["cpu_seconds"] > 0 and figures["convert"]["cpu_seconds"] > 0
    assert sweep["sweep_bytes"] <= sweep["search_bytes"] == first["bytes"] and sweep["swept"] < sweep["candidates"]
