"""The kinds of far dependence that calibration and training practise."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_swa.data.retrieval import CUE, RetrievalSamples

from ..tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXT = np.random.default_rng(0).integers(10, len(TOKENIZER), 3000)


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 200), st.integers(0, 9000))
def test_any_sizes_give_whole_samples_within_the_reach(index, window, more, reach):
    samples = RetrievalSamples(TOKENIZER, TEXT, window + more, window, reach, 0)
    sample, (ids, passage) = samples[index], samples.recital(index)
    assert {len(part) for part in sample} == {window + more}
    assert sample.position_ids[0] == 0 and sample.position_ids[-1] < max(reach, window + more)
    assert len(ids) <= window + more and ids[len(ids) - len(ids[passage]) :] == ids[passage]


@given(st.integers(0, 99))
def test_each_repeated_token_follows_its_cue_beyond_the_window(number):
    ids, _, _, retrieved = RetrievalSamples(TOKENIZER, TEXT, 512, 64, 512, 0)[4 * number + 1]
    assert sum(retrieved) > 64
    for at in np.flatnonzero(retrieved):
        wanted = ids[at + 1 - CUE : at + 2]
        assert any(ids[first : first + CUE + 1] == wanted for first in range(at - 64 - CUE))


def test_jumps_come_close_to_the_reach():
    samples = RetrievalSamples(TOKENIZER, TEXT, 128, 16, 8192, 0)
    assert 7800 < max(samples[index].position_ids[-1] for index in range(80)) < 8192
