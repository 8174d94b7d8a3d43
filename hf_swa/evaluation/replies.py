"""Comparing a model's predictions with the original's, along a reply to each of the user's prompts."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.traffic import Prompt
from ..models.inspection import find_spec
from ..planning.pieces import ROWS_AT_ONCE
from ..runtime.prefill import chunk_tokens
from .intervals import Record
from .reading import Reader

LEAST = -1e4  # a log-probability; a token that a model rules out must not make the KL NaN


class Reference(NamedTuple):
    """A reply, and what the original model predicts along it. It serves any number of comparisons."""

    prompt: list[int]
    reply: list[int]
    states: list[Tensor]  # on the host, for each piece of the reply
    logits: Callable[[Tensor], Tensor]  # of a piece's states


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None}


def _after(reader: Reader, prompt: list[int]) -> Reader:
    """A reader that has read all but the last token."""
    reader, ids, step = reader.fork(), prompt[:-1], chunk_tokens(reader.model.device.type)
    for first in range(0, len(ids), step):
        reader.read(ids[first : first + step], 0)
    return reader


def _along(reader: Reader, last: int, reply: list[int]) -> Iterator[Tensor]:
    """The logits that predict the reply, a piece at a time."""
    ids = [last, *reply[:-1]]
    for first in range(0, len(ids), ROWS_AT_ONCE):
        yield reader.read(piece := ids[first : first + ROWS_AT_ONCE], len(piece))


def _decode(reader: Reader, last: int, most: int, stops: Collection[int]) -> list[int]:
    ids = [last]
    while len(ids) <= most and (len(ids) == 1 or ids[-1] not in stops):
        ids.append(int(reader.read(ids[-1:], 1).argmax()))
    return ids[1:]


def greedy(reader: Reader, prompt: Prompt, stops: Collection[int]) -> list[int]:
    """The likeliest token at each step, up to and with one that ends the reply."""
    return _decode(_after(reader, prompt.ids), prompt.ids[-1], prompt.room, stops)


def likeliest(reader: Reader, prompt: list[int], reply: list[int]) -> list[int]:
    """The model's likeliest token at each place of a reply."""
    return torch.cat([piece.argmax(-1) for piece in _along(_after(reader, prompt), prompt[-1], reply)]).tolist()


@torch.no_grad()
def reference(original: Reader, prompt: Prompt, stops: Collection[int]) -> Reference:
    """Along the prompt's own reply, or else the original's greedy one.

    Logits are many times wider than the states that they come from, so it keeps those and the output layer. It keeps
    the logits themselves only if the model's head has an unknown form.
    """
    reader, last = _after(original, prompt.ids), prompt.ids[-1]
    reply = prompt.reply or _decode(reader.fork(), last, prompt.room, stops)
    spec, pieces = find_spec(original.model), _along(reader, last, reply)
    if not (head := spec and spec.head):
        return Reference(prompt.ids, reply, [piece.cpu() for piece in pieces], lambda states: states)
    linear, inputs = original.model.get_output_embeddings(), []
    with linear.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0])):
        states = [inputs.pop()[-len(piece) :].to("cpu", copy=True) for piece in pieces]

    def logits(states: Tensor) -> Tensor:
        scores = linear(states.to(linear.weight.device)) * head.after
        return (scores / head.cap).tanh() * head.cap if head.cap else scores

    return Reference(prompt.ids, reply, states, logits)


@torch.no_grad()
def compare(reader: Reader, reference: Reference) -> Record:
    """Summed over the reply's `tokens`: KL(original, this model) in nats, and how often the likeliest is the `same`."""
    prompt, reply, kl, same = reference.prompt, reference.reply, 0.0, 0
    for states, logits in zip(reference.states, _along(_after(reader, prompt), prompt[-1], reply), strict=True):
        was = reference.logits(states).to(logits.device)
        width = min(was.shape[1], logits.shape[1])  # checkpoints may pad one vocabulary differently
        was, now = (each[:, :width].float().log_softmax(-1).clamp(min=LEAST) for each in (was, logits))
        if (terms := F.kl_div(now, was, reduction="none", log_target=True).sum(-1)).isnan().any():
            raise FloatingPointError("the model's logits are NaN; try --dtype float32")
        kl += float(terms.clamp(min=0).sum())
        same += int((was.argmax(-1) == now.argmax(-1)).sum())
    return {"length": len(prompt), "tokens": len(reply), "kl": kl, "same": same}
