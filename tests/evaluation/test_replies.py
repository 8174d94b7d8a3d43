"""Comparing models along replies, against plain forwards."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_swa.data.traffic import Prompt
from hf_swa.evaluation import replies
from hf_swa.evaluation.reading import Reader

from ..tiny import DEVICE, tiny, tokens
from .test_evaluation import MODELS

pytestmark = pytest.mark.usefixtures("no_grad")
ORIGINALS = MODELS | {
    "capped logits": tiny("gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None),
    "scaled logits": tiny("granite", logits_scaling=4.0),
}


def log_probs(model, prompt, reply):
    return model(torch.tensor([prompt + reply], device=DEVICE)).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("kind", ["stock", "capped logits", "scaled logits", "no KV cache"])
@settings(max_examples=8)
@given(length=st.integers(1, 30), given_tokens=st.integers(0, 12))
def test_kl_and_agreement_equal_those_of_plain_forwards(kind, length, given_tokens, monkeypatch):
    monkeypatch.setattr(replies, "chunk_tokens", lambda _: 7)
    monkeypatch.setattr(replies, "ROWS_AT_ONCE", 5)
    original, other, ids = ORIGINALS[kind], MODELS["hybrid"], tokens(42).tolist()
    reference = replies.reference(Reader(original), Prompt("", ids[:length], ids[30:][:given_tokens], 6), ())
    was, now = (log_probs(model, ids[:length], reference.reply) for model in (original, other))
    assert reference.reply == (ids[30:][:given_tokens] or was.argmax(-1).tolist())
    assert replies.compare(Reader(other), reference) == {
        "length": length,
        "tokens": given_tokens or 6,
        "kl": pytest.approx(float((was.exp() * (was - now)).sum()), rel=2e-3, abs=1e-4),
        "same": int((was.argmax(-1) == now.argmax(-1)).sum()),
    }


def test_a_reply_ends_with_its_stop_token_and_a_reference_holds_no_logits():
    reader, prompt = Reader(MODELS["stock"]), Prompt("", tokens(9).tolist(), [], 8)
    reply = replies.greedy(reader, prompt, ())
    assert len(reply) == 8 and replies.greedy(reader, prompt, {reply[3]}) == reply[: reply.index(reply[3]) + 1]
    assert [x.shape for x in replies.reference(reader, prompt, ()).states] == [(8, reader.model.config.hidden_size)]
