"""The benchmark scripts run, and their agreement check can fail. Nothing here judges a time."""

import pytest
import torch

from eval import speed, timing


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("suite", ["cpu", "gpu"])
def test_every_case_reports_ours_and_a_peer(suite):
    rows = speed.main([suite, "--tiny"])
    assert {"first token", "decode", "KV cache", "attention, forward and backward"} <= {row["figure"] for row in rows}
    assert all(row["ours"] > 0 and row["peers"][row["peer"]] > 0 for row in rows if row["figure"] != "set-up")


def test_contenders_that_disagree_stop_the_benchmark():
    with pytest.raises(AssertionError, match="disagree"):
        timing.check_agreement(torch.ones(4), torch.ones(4) * 1.01)
