"""What the verdict, the tables and `--fail-under` make of known results."""

import math
import random

import pytest

from hf_swa.evaluation.results import summarize
from hf_swa.evaluation.summary import shortfalls, tables, verdict

LENGTHS, DEPTHS = (512, 1024, 2048), 5
PATTERN = {"window": 128, "sinks": 4, "full_heads": {}}


def results(before, after, samples=20, task="multikey", threshold=0.9, control=0, distance=200, **more):
    """Each side as its accuracies at the three lengths. A question that one side fails, a worse one fails too."""

    def side(accuracies, pattern):
        records, count = [], samples * DEPTHS
        for length, accuracy in zip(LENGTHS, accuracies, strict=True):
            for index, rank in enumerate(random.Random(length).sample(range(count), count)):
                right = rank < round(accuracy * count)
                place = {"task": task, "length": length, "sample": index // DEPTHS, "depth": index % DEPTHS}
                records.append(place | {"distance": distance, "correct": float(right), "log_prob": 5.0 * right - 6})
        return {
            **{"name": "it", "needle": records, "pattern": pattern, "limit": None, "refusal": [], "cost": []},
            **{"perplexity": {"value": 10}, "kv_bytes": 31 if pattern else 100, "tasks": {}, "cache_bytes": []},
            "control": [{"task": task, "length": 512, "correct": control}],
            "shape": {"softmax_layers": 2, "kv_heads": 2},
        }

    data = {"before": side(before, None), "after": side(after, PATTERN), "variants": [], "pattern": PATTERN}
    data |= {"rivals": [], "prompts": None}
    for key, (was, now) in more.items():
        data["before"][key], data["after"][key] = was, now
    data["settings"] = {"needle_tasks": [task], "threshold": threshold, "lengths": LENGTHS, "text": "text"}
    data["settings"]["spot_checks"] = []
    data |= {"model": {"advertised_context": None, "trained_context": None}, "environment": {"hardware": "CPU"}}
    return data | {"summary": summarize(data)}


def harness(*values, stderr=0.01, higher_is_better=True, own=True, far=900):
    counts = {"samples": 900, "longer_than_window": far, "longer_than_max_length": 0, "own": own}
    metrics = ({"score": {"value": x, "stderr": stderr, "higher_is_better": higher_is_better}} for x in values)
    return [{"mine": counts | {"metrics": each}} for each in metrics]


@pytest.mark.parametrize(
    ("data", "effective", "retained"),
    [
        (results([0.8, 0.72, 0.48], [0.8, 0.3, 0.8]), [1024, 512], 0.95),
        (results([0.9, 0.9, 0.8], [0.85, 0.45, 0], threshold="ruler"), [1024, None], 0.5),
        (results([0, 0, 0], [0, 0, 0]), [None, None], None),
        (results([0.5] * 3, [0.5] * 3, control=0.4), [None, None], None),
    ],
)
def test_effective_context_and_retention(data, effective, retained):
    task = data["summary"]["tasks"]["multikey"]
    assert [side["effective_context"] for side in (task["before"], *task["variants"])] == effective
    assert data["summary"]["retained"] == pytest.approx(retained)


def test_a_loss_at_the_longest_length_is_not_averaged_away():
    data = results([0.9, 0.8, 0.68], [0.96, 0.82, 0.48])
    assert data["summary"]["retained"] == pytest.approx(0.95, abs=0.001)
    first, second, *_ = lines = verdict(data)
    assert "multikey at 2,048 tokens, where accuracy goes from 68% to 48% (-20 ± " in first and "by -1.00 ± " in first
    assert second.startswith("At 2,048 tokens the KV cache takes 31% of the memory, and accuracy goes from 68% to 48%")
    assert "95%" not in " ".join(lines)
    assert tables(data)["effective"].rows == [["multikey", "512", "no clear gain"]]
    assert [cell[:2] for cell in tables(data)["measures"].rows[0][1:]] == ["68", "48"]
    assert shortfalls(data, 0.9) == ["it keeps 70.6% on multikey at 2,048 tokens, under 90.0%"]
    assert tables(results([0.9, 0.5, 0.5], [0.9, 0.9, 0.5]))["effective"].rows == [["multikey", "512", "1,024"]]


def test_equal_answers_to_a_few_questions_do_not_show_that_nothing_is_lost():
    assert "leave room for one of 14 points" in verdict(results([1] * 3, [1] * 3, samples=4))[0]
    assert "no interval" in verdict(results([1] * 3, [1] * 3, samples=1))[0]


def test_the_worst_loss_leads_whatever_measured_it():
    perplexity = [{"value": 10, "stretches": [2, 2.6]}, {"value": 20, "stretches": [2.69, 3.3]}]
    lines = verdict(results([1] * 3, [1, 0.8, 0.9], perplexity=perplexity, tasks=harness(0.5, 0.1)))
    assert lines[0] == "mine score worsens from 0.5 to 0.1."
    assert lines[1] == "Perplexity on text changes by +100.0% (+87.7% to +113.1%)."
    assert "multikey at 1,024 tokens" in lines[2]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (results([1] * 3, [1] * 3, task="documents"), None),
        (results([1] * 3, [1] * 3, samples=2), None),
        (results([1] * 3, [1] * 3, samples=2, task="documents"), "your documents is inconclusive"),
        (results([1] * 3, [1] * 3, samples=1, task="needle"), "your needle is inconclusive"),
        (results([1] * 3, [1, 1, 0.92], task="needle"), "your needle is inconclusive"),
        (results([0] * 3, [0] * 3, task="needle"), "your needle could not measure what it loses: the unpatched"),
        (results([1] * 3, [1] * 3, task="needle", distance=9), "no answer lay beyond the window"),
        (results([0] * 3, [0] * 3), "no task could measure"),
        (results([0.8, 0.72, 0.48], [0.8, 0.3, 0.8]), "41.7% on multikey at 1,024 tokens"),
        (results([1] * 3, [1] * 3, tasks=harness(0.5, 0.25)), "50.0% on mine score"),
        (results([1] * 3, [1] * 3, tasks=harness(0.5, 0.25, stderr=0.2, own=False)), None),
        (results([1] * 3, [1] * 3, tasks=harness(0, 0, own=False, far=0)), None),
        (results([1] * 3, [1] * 3, tasks=harness(0.8, 0.79)), None),
        (results([1] * 3, [1] * 3, tasks=harness(10, 10.5, stderr=None, higher_is_better=False)), None),
        (results([1] * 3, [1] * 3, tasks=harness(0.8, 0.5, stderr=0.13)), "your mine score is inconclusive"),
        (results([1] * 3, [1] * 3, tasks=harness(0.8, 0.73)), "your mine score is inconclusive"),
        (results([1] * 3, [1] * 3, tasks=harness(1, 1, stderr=0, far=9)), "your mine score is inconclusive"),
        (results([1] * 3, [1] * 3, tasks=harness(0, 0, stderr=0)), "has no score to lose"),
        (results([1] * 3, [1] * 3, tasks=harness(1, 1, higher_is_better=None)), "has no score to lose"),
        (results([1] * 3, [1] * 3, tasks=harness(0.8, 0.8, far=0)), "every sample fits in the window"),
        (results([0.9, 0.9, 0.1], [0.9, 0.9, 0], task="needle"), "does too badly at 2,048 tokens"),
        (results([1] * 3, [1] * 3, tasks=harness(10, 40, higher_is_better=False)), "25.0% on mine score"),
    ],
)
def test_fail_under(data, reason):
    found = "; ".join(shortfalls(data, 0.9))
    assert reason in found if reason else not found


def test_the_verdict_names_what_the_users_lm_eval_task_leaves_open():
    assert (
        "mine score goes from 0.8 to 0.5" in verdict(results([1] * 3, [1] * 3, tasks=harness(0.8, 0.5, stderr=0.13)))[0]
    )
    assert "no score on mine" in verdict(results([1] * 3, [1] * 3, tasks=harness(0, 0)))[0]


def test_a_built_in_task_that_passes_does_not_cover_for_the_users_own():
    data, own = results([1] * 3, [1] * 3), results([0] * 3, [0] * 3, task="needle")
    for side in ("before", "after"):
        data[side]["needle"] += own[side]["needle"]
    data["settings"]["needle_tasks"].insert(0, "needle")
    [reason] = shortfalls(data | {"summary": summarize(data)}, 0.9)
    assert reason.startswith("your needle could not measure")


def with_rival(data, size, accuracy, perplexity):
    """The variant has 31 of 100 bytes and a perplexity of 10.5."""

    def costs(size, value):
        stretches = [math.log(value) + noise * (value - 10) for noise in (-0.001, 0, 0.001)]
        return {
            "cache_bytes": [{"length": 2048, "bytes": size}],
            "perplexity": {"value": value, "stretches": stretches},
        }

    rival = results([1] * 3, [accuracy] * 3)["after"] | {"name": "4-bit cache"} | costs(size, perplexity)
    rival["needle"] = [record for record in rival["needle"] if record["length"] == 2048 and record["sample"] < 10]
    return data | {
        "before": data["before"] | costs(100, 10),
        "after": data["after"] | costs(31, 10.5),
        "rivals": [rival],
    }


@pytest.mark.parametrize(
    ("size", "accuracy", "perplexity", "said"),
    [
        (28, 0.8, 10.1, "the better choice: it takes 28% of the memory at 2,048 tokens, against 31%, and it is sig"),
        (28, 0.8, 10.5, "the better choice: it takes 28% of the memory at 2,048 tokens, against 31%, and no measure"),
        (53, 0.8, 10.1, "cache takes 53% of the memory at 2,048 tokens, against 31%; it is significantly better on p"),
        (28, 0.3, 10.1, "cache takes 28% of the memory at 2,048 tokens, against 31%; it is significantly better on "
         "perplexity and worse on multikey."),
    ],
)  # fmt: skip
def test_the_verdict_says_when_rounding_alone_is_the_better_choice(size, accuracy, perplexity, said):
    data = with_rival(results([1] * 3, [0.8] * 3), size, accuracy, perplexity)
    assert said in " ".join(verdict(data))
    assert tables(data)["rivals"].rows[2][0] == "multikey, % of 50 questions"


@pytest.mark.parametrize(("nats", "is_better"), [(0.05, True), (0.5, False)])
def test_a_sure_but_tiny_change_in_log_p_does_not_count_against_the_rival(nats, is_better):
    data = with_rival(results([1] * 3, [1] * 3), 28, 1, 10.1)
    for record in data["rivals"][0]["needle"]:
        record["log_prob"] -= nats
    assert ("the better choice" in " ".join(verdict(data))) == is_better


def replies(count, length, share):
    return [{"length": length, "tokens": 100, "kl": 1.0, "same": round(100 * share) + i % 2} for i in range(count)]


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        (replies(8, 900, 0.95), None),
        (replies(8, 900, 0.85), "keeps 85.5% of the likeliest tokens on your prompts"),
        (replies(50, 20, 0.99) + replies(4, 200, 0.8), "80.5% of the likeliest tokens on your prompts that leave"),
        (replies(50, 300, 0.99) + replies(4, 2000, 0.8), "on your prompts of up to 2,048 tokens, under 90.0%"),
        (replies(1, 900, 0.99), "your prompts are inconclusive"),
        (replies(8, 33, 0.99), "none of them leaves the window"),
        (replies(8, 34, 0.99), None),
    ],
)
def test_fail_under_on_the_users_prompts(records, reason):
    data = results([0] * 3, [0] * 3) | {"prompts": {"variants": [records], "rivals": [], "precision": None}}
    found = "; ".join(shortfalls(data | {"summary": summarize(data)}, 0.9))
    assert reason in found if reason else not found
