"""Budgets that choose bits with heads, and other projects' scores."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_swa
from hf_swa import InputError, Pattern
from hf_swa.spec.budget import Budget, Scores
from hf_swa.spec.layers import LayerSpec
from hf_swa.spec.sizes import KVShape

from ..commands.test_commands import run
from ..tiny import tokens

SMOLLM2 = KVShape([LayerSpec(None, 9, 3, 64, 64)] * 30, 2)
TWO_LAYERS = SMOLLM2._replace(layers=SMOLLM2.layers[:2])
TABLE = [[0.25, 1.0, -3.5], [0.0, 4.5, 0.75]]


def fitted(share, length=8192, kv_dtype=None, kv=SMOLLM2):
    return Budget(kv, Pattern(128), "head", None, share, length, kv_dtype)


@pytest.mark.parametrize(
    ("share", "given_dtype", "kv_dtype", "heads"),
    [
        (0.1, None, "int4", 27),
        (0.3, None, "int8", 47),
        (0.8, None, None, 69),
        (0.1, "none", None, 7),
        (0.1, "fp8", "fp8", 13),
        (0.3, "int4", "int4", 90),
        (0.0185, None, None, 0),
    ],
)
def test_a_budget_gives_up_bits_for_heads_unless_they_are_given(share, given_dtype, kv_dtype, heads):
    pattern = fitted(share, kv_dtype=given_dtype).choose(None)
    assert (pattern.kv_dtype, pattern.num_full_heads) == (kv_dtype, heads)


def test_a_budget_stays_with_8_bits_where_int4_is_refused():
    assert fitted(0.1, kv=KVShape([LayerSpec(None, 9, 3, 63, 63)] * 30, 2)).start.kv_dtype == "int8"


@given(
    st.floats(0.05, 1),
    st.sampled_from([150, 300, 600, 8192]),  # at the first two, a rounded full head is smaller than a window
    st.sampled_from([None, "none", "int8", "int4"]),
    st.lists(st.tuples(st.sampled_from([None, None, 64, 512]), st.sampled_from([16, 64])), min_size=1, max_size=5),
    st.integers(0, 99),
)
def test_a_budget_holds_and_no_further_head_would_fit(share, length, kv_dtype, layers, seed):
    kv = KVShape([LayerSpec(window, 6, 3, width, width) for window, width in [(None, 64), *layers]], 2)
    limit = share * kv.allocated(None, length)
    try:
        budget = fitted(share, length, kv_dtype, kv)
    except InputError:
        assert kv.allocated(Pattern(128), length) > limit
        return
    pattern = budget.choose(Scores("head", np.random.default_rng(seed).random((len(kv.layers), 3)).tolist()))
    assert kv.allocated(pattern, length) <= limit
    for layer, (head,) in budget.choices:
        if head not in (heads := pattern.full_heads.get(layer, ())):
            more = Pattern(128, 4, {**pattern.full_heads, layer: (*heads, head)}, pattern.kv_dtype)
            assert kv.allocated(more, length) > limit


@pytest.mark.parametrize(
    "content",
    [
        b"2.500000000000000000e-01\t1.0e+00\t-3.5e+00\n0.0e+00\t4.5e+00\t7.5e-01\n",
        "\ufeffScores, run 2\r\n\r\n0.25\t1\t-3.5\t\r\n\t\t\r\n0\t4.5\t0.75\r\n".encode(),
        "0.25\t1\t-3.5\n0\t4.5\t0.75".encode("utf-16"),
        b"layer;a;b;c\nfirst;0,25;1;-3,5\nsecond;0;4,5;0,75\n",
        b',0,1,2\n0,0.25,1,"-3.5"\n1,0, 4.5, 0.75\n',
        b"# from numpy\n0.25 1 -3.5\n0   4.5  0.75\n",
    ],
)
def test_a_table_of_scores_is_read_as_it_is_saved(content, tmp_path):
    (path := tmp_path / "full_attention_heads.tsv").write_bytes(content)
    assert Scores.read(path, TWO_LAYERS, "head") == Scores("head", TABLE)
    assert Scores.read(path, TWO_LAYERS, "layer").values == [[-0.75] * 3, [1.75] * 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "0 rows, and this model has 2 layers"),
        ("1\t1\t0\n" * 3, "3 rows, and this model has 2 layers"),
        ("1\t0\t1\t1\t0\t0\t0\t1\t1\n" * 2, "line 1 has 9 columns, and this model's layers have 3 KV heads"),
        ("1\t0\t1\n1\tnan\t0\n", "line 2 has 'nan'"),
        ("1\t\t1\n1\t0\t0\n", "line 1 has ''"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(content, message, tmp_path):
    (path := tmp_path / "masks.tsv").write_text(content)
    with pytest.raises(InputError, match=f"masks.tsv: .*{message}"):
        Scores.read(path, TWO_LAYERS, "head")


def test_the_commands_take_a_table_a_budget_and_a_kv_dtype(saved_model, tmp_path, no_grad):
    def patched(name, model=saved_model(), **options):  # noqa: B008
        assert run("patch", model, out=tmp_path / name, **options) == 0
        return hf_swa.get_pattern(hf_swa.load(tmp_path / name))

    np.savetxt(table := tmp_path / "masks.tsv", [[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 1, 0]], delimiter="\t")
    heads = {0: [1], 1: [0, 3]}  # of equal scores, the lower layers'
    assert patched("exact", window=16, full=0.25, scores=table) == Pattern(16, 4, heads)
    assert patched("fp8", tmp_path / "exact", kv_dtype="fp8") == Pattern(16, 4, heads, "fp8")
    assert patched("wider", tmp_path / "fp8", window=20, full_layers=[1]) == Pattern(20, 4, {1: range(4)}, "fp8")
    assert patched("again", tmp_path / "fp8", kv_dtype="none") == Pattern(16, 4, heads)
    assert run("patch", saved_model(), out=tmp_path / "exact", window=16, full=0.25, scores=table, kv_dtype="int8") == 2
    budget = {"window": 16, "kv_budget": 0.12, "kv_length": 500, "scores": table}
    assert patched("budget", **budget) == patched("budget", **budget) == Pattern(16, 4, heads, "int4")
    assert hf_swa.load(tmp_path / "budget")(tokens(1, 500).cpu()).past_key_values.nbytes <= 0.12 * 12 * 500 * 64
    exact = patched("older", kv_dtype="none", **budget)  # as a release without rounding began it
    record = json.loads((path := tmp_path / "older/.hf-swa/job.json").read_text())
    del record["job"]["kv_dtype"]
    path.write_text(json.dumps(record))
    assert patched("older", **budget) == exact and exact.kv_dtype is None
