"""The choice among candidates, against a sweep of made-up qualities."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_swa.spec.budget import Scores
from hf_swa.spec.candidates import MOST, Space, windows_for
from hf_swa.spec.layers import LayerSpec
from hf_swa.spec.search import AIM, FINALISTS, WORTH, Recovery, Search
from hf_swa.spec.sizes import KVShape

KV = KVShape([LayerSpec(None, 9, 3, 64, 64)] * 10, 2)
SCORES = Scores("head", [[random.Random(f"{layer} {head}").random() for head in range(3)] for layer in range(10)])
SPACE = Space(KV, 8192, windows_for(8192)[:5], 4, None, "head")
LADDERS = SPACE.ladders(SCORES)
EVERY = {each for ladder in LADDERS for each in ladder}
MEASURES = ("perplexity", "prompts", "needles")
ROUNDING = {None: 0, "int8": 0.02, "int4": 1}
# For each measure: what a window loses, how fast that falls with its width and with full heads, and what 4 bits lose.
laws = st.tuples(
    *[st.tuples(st.floats(0.01, 3), st.floats(0, 1), st.floats(1, 8), st.floats(0, 0.1)) for _ in MEASURES]
)


def quality(law, left=1.0, calls=None):
    def kept(candidate, measure):
        (scale, by_window, by_heads, bits), pattern = law[MEASURES.index(measure)], candidate.pattern
        loss = scale * (128 / pattern.window) ** by_window * (1 - pattern.num_full_heads / 30) ** by_heads
        calls is None or calls.append((candidate, measure))
        return math.exp(-(loss + bits * ROUNDING[pattern.kv_dtype]) * (left if candidate.trained else 1))

    return kept


def lowest(kept, candidate):
    return min(kept(candidate, measure) for measure in MEASURES)


def search(kept, finalists, guess=0.5, ladders=LADDERS):
    return Search(ladders, dict.fromkeys(MEASURES, Recovery(guess)), kept, finalists)


@pytest.mark.parametrize(
    ("length", "windows"), [(32768, [4096, 2048, 1024]), (1500, [256, 128, 64]), (100, [16, 8]), (4, [2, 1])]
)
def test_windows_are_powers_of_two_up_to_a_quarter(length, windows):
    assert windows_for(length)[:3] == windows


@given(st.sampled_from([None, "none", "fp8", "int4"]), st.sampled_from(["head", "layer"]), st.floats(0.03, 1))
def test_ladders_keep_what_is_given_follow_the_ranking_and_fit(kv_dtype, unit, share):
    space = Space(KV, 8192, [128], 7, kv_dtype, unit, share * SPACE.whole)
    for ladder in space.ladders(SCORES):
        heads = [{(n, h) for n, own in x.pattern.full_heads.items() for h in own} for x in ladder]
        assert all(a < b for a, b in zip(heads, heads[1:], strict=False))
        for each in ladder:
            assert each.bytes == KV.allocated(each.pattern, 8192) <= min(share, MOST) * SPACE.whole
            assert (each.pattern.window, each.pattern.sinks, each.is_plain) == (
                128,
                7,
                each.pattern.num_full_heads == 30,
            )
            assert not kv_dtype or (each.pattern.kv_dtype or "none") == kv_dtype
            assert unit == "head" or each.pattern.num_full_heads % 3 == 0


@given(laws, st.floats(0.5, 0.999))
def test_without_training_it_finds_what_a_sweep_does_from_few_candidates(law, keep):
    calls, kept = [], quality(law)
    first, *safer = search(quality(law, calls=calls), 0).smallest(keep)
    assert len(calls) == len(set(calls)) < len(EVERY) * len(MEASURES) / 5 and not any(x.trained for x, _ in calls)
    if passing := [each.bytes for each in EVERY if lowest(kept, each) >= keep**AIM]:
        assert lowest(kept, first) >= keep and first.bytes <= WORTH * min(passing)
    assert all(each.bytes > first.bytes and lowest(kept, each) >= keep for each in safer)


@given(laws, st.floats(0.6, 0.97), st.floats(0.1, 1.5), st.floats(0.1, 1))
def test_finalists_correct_a_wrong_guess_of_what_training_recovers(law, keep, left, guess):
    calls, kept = [], quality(law, left)
    proposals = list(search(quality(law, left, calls), FINALISTS, guess).smallest(keep))
    assert len({each for each, _ in calls if each.trained}) <= FINALISTS
    assert all(lowest(kept, each) >= keep for each in proposals)
    sweep = [each._replace(trained=left < 1) for each in EVERY]
    assert proposals[0].bytes <= WORTH**2 * min(each.bytes for each in sweep if lowest(kept, each) >= keep**AIM)


def test_a_plain_cache_that_fails_does_not_rule_out_the_hybrids_under_it():
    def kept(candidate, measure):
        return 0.99 if 8 <= candidate.pattern.num_full_heads <= 24 else 0.5

    found = next(search(kept, 0).smallest(0.9))
    assert found.bytes == min(each.bytes for each in EVERY if kept(each, "") > 0.9)


def test_if_nothing_passes_only_the_nearest_is_proposed():
    kept, ladders = quality([(1, 0.5, 2, 0.1)] * 3), SPACE._replace(kv_dtype="int4").ladders(SCORES)
    (nearest,) = search(kept, FINALISTS, ladders=ladders).smallest(0.99)
    assert nearest.is_plain and lowest(kept, nearest) == pytest.approx(math.exp(-0.1))


@settings(max_examples=10)
@given(laws, st.floats(0.03, 0.6), st.floats(0.1, 0.99))
def test_a_budget_gets_the_best_that_fits(law, share, left):
    ladders, kept = SPACE._replace(limit=share * SPACE.whole).ladders(SCORES), quality(law, left)
    found = search(kept, FINALISTS, ladders=ladders).best()
    sweep = [lowest(kept, ladder[-1]._replace(trained=True)) for ladder in ladders]
    assert found.bytes <= share * SPACE.whole and lowest(kept, found) == pytest.approx(max(sweep))
