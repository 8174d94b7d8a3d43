"""Text for when the user brings none: the model's own samples."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor

from ..console import progress
from ..models.context import context_of
from .corpus import Corpus, Document
from .prompts import Frame, encode

LONGEST = 1024
TOP_K = 50
NOISE = 2**20  # random numbers in the table
OPENINGS = (
    "The history of {} begins",
    "A short guide to {}\n\n",
    "For many years, nobody in the town had thought about {}. Then",
    "Researchers who study {} have found",
    "Question: What should a beginner know about {}?\nAnswer:",
    "Dear Sam,\n\nYou asked me about {}, so",
    "In a report published on Monday about {}, officials said",
    '"Tell me about {}," she said.',
)
TOPICS = (
    "bridges, bees, the Roman army, jazz, volcanoes, chess, railways, bread, sorting algorithms, the Moon, banking,"
    " whales, football, printing, vaccines, deserts, cinema, elections, tea, lighthouses, algebra, forests, opera, "
    "shipping, electricity, poetry, glaciers, contract law, gardening, radio, the Silk Road, databases"
).split(", ")


class _Draw(LogitsProcessor):
    """Makes greedy decoding sample, by adding Gumbel noise that depends only on the document, the step and the token.

    A random generator's draws would depend on the batch and on the device too.
    """

    def __init__(self, noise: torch.Tensor, offsets: torch.Tensor, bar: Any) -> None:
        self.noise, self.offsets, self.bar = noise, iter(offsets.T), bar

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.bar.update(len(scores))
        best, tokens = scores.topk(min(TOP_K, scores.shape[1]))
        noisy = best + self.noise[(next(self.offsets)[:, None] + tokens) % NOISE]
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, noisy)


@contextlib.contextmanager
def _only(model: Any, config: GenerationConfig) -> Iterator[None]:
    """A config that is merely passed to `generate` would be filled up from the model's own."""
    own, model.generation_config = model.generation_config, config
    try:
        yield
    finally:
        model.generation_config = own


def corpus_size(config: Any, unaffected: int, documents: int) -> tuple[int, int]:
    """How many documents of what length. `unaffected` is window + sinks."""
    return documents, min(max(3 * unaffected, 256), LONGEST, context_of(config) - 1)


def sample_corpus(model: Any, tokenizer: Any, count: int, length: int, seed: int, batch: int) -> Corpus:
    """None is held out, as evaluation reads real text."""
    return Corpus([Document(np.array(x)) for x in sample_documents(model, tokenizer, count, length, seed, batch)], [])


def sample_documents(model: Any, tokenizer: Any, count: int, length: int, seed: int, batch: int) -> list[list[int]]:
    """`count` documents of about `length` tokens, each from its own opening and free of special tokens."""
    prompts = [opening.format(topic) for opening, topic in itertools.product(OPENINGS, TOPICS)]
    random.Random(seed).shuffle(prompts)
    start, openings = (
        Frame.plain(tokenizer).opening,
        [encode(tokenizer, text, opens=True)[: length // 2] for text in prompts],
    )
    encoded, width = list(itertools.islice(itertools.cycle(openings), count)), max(map(len, openings))
    special = {
        *tokenizer.all_special_ids,
        *getattr(tokenizer, "added_tokens_decoder", ()),
        *range(len(tokenizer), model.config.get_text_config().vocab_size),
    }
    config = GenerationConfig(max_length=len(start) + length, suppress_tokens=sorted(special), pad_token_id=0)
    rng = np.random.default_rng(seed)
    noise = torch.tensor(rng.gumbel(size=NOISE), dtype=torch.float32, device=model.device)
    offsets = torch.tensor(rng.integers(NOISE, size=(count, LONGEST)), device=model.device)
    documents = []
    with _only(model, config), progress("Sampling text", "token", total=count * (length - width)) as bar:
        for first in range(0, count, batch):
            rows = encoded[first : first + batch]
            mask = torch.tensor([[0] * (width - len(ids)) + [1] * (len(start) + len(ids)) for ids in rows])
            ids = torch.tensor([[0] * (width - len(ids)) + start + ids for ids in rows])
            draw = _Draw(noise, offsets[first : first + batch], bar)
            out = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), logits_processor=[draw])
            documents += [prompt + row[ids.shape[1] :] for prompt, row in zip(rows, out.tolist(), strict=True)]
    return documents
