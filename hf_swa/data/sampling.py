"""Text for when the user brings none: the model's own samples."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import GenerationConfig, StoppingCriteria

from .. import machine
from ..families import context_of
from .corpus import Corpus, Document
from .prompts import Frame, encode

BATCH = 64
LONGEST = 1024
SECONDS = 70
PASSES = 4.0  # sampling a token costs about this many times reading one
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


class _Progress(StoppingCriteria):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.bar.update(len(input_ids))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


@contextlib.contextmanager
def _only(model: Any, config: GenerationConfig) -> Iterator[None]:
    """A config that is merely passed to `generate` would be filled up from the model's own."""
    own, model.generation_config = model.generation_config, config
    try:
        yield
    finally:
        model.generation_config = own


def sample_corpus(model: Any, tokenizer: Any, unaffected: int, seconds_per_token: float, seed: int) -> Corpus:
    """A quarter of the documents is held out. `unaffected` is window + sinks, which the held-out text must exceed."""
    length = min(max(3 * unaffected, 256), LONGEST, context_of(model.config) - 1)
    count = machine.affordable(SECONDS, PASSES * length * seconds_per_token, least=16, most=256)
    count = max(count, 4 * (unaffected // (length // 2) + 1))
    documents = [Document(np.array(ids)) for ids in sample_documents(model, tokenizer, count, length, seed)]
    return Corpus(documents[count // 4 :], documents[: count // 4])


def sample_documents(model: Any, tokenizer: Any, count: int, length: int, seed: int) -> list[list[int]]:
    """`count` documents of `length` tokens, each from its own opening and free of special tokens."""
    prompts = [opening.format(topic) for opening, topic in itertools.product(OPENINGS, TOPICS)]
    random.Random(seed).shuffle(prompts)
    start = Frame.plain(tokenizer).opening
    encoded = [encode(tokenizer, text)[: length // 2] for text in itertools.islice(itertools.cycle(prompts), count)]
    special = {
        *tokenizer.all_special_ids,
        *tokenizer.added_tokens_decoder,
        *range(len(tokenizer), model.config.get_text_config().vocab_size),
    }
    config = GenerationConfig(
        do_sample=True,
        top_k=50,
        max_length=len(start) + length,
        suppress_tokens=sorted(special),
        pad_token_id=0,
    )
    documents = []
    total = sum(length - len(prompt) for prompt in encoded)
    with _only(model, config), torch.random.fork_rng(), tqdm(total=total, desc="Sampling text", unit="token") as bar:
        torch.manual_seed(seed)
        for first in range(0, count, BATCH):
            batch = encoded[first : first + BATCH]
            width = max(map(len, batch))
            mask = torch.tensor([[0] * (width - len(ids)) + [1] * (len(start) + len(ids)) for ids in batch])
            ids = torch.tensor([[0] * (width - len(ids)) + start + ids for ids in batch])
            out = model.generate(
                ids.to(model.device), attention_mask=mask.to(model.device), stopping_criteria=[_Progress(bar)]
            )
            documents += [prompt + row[ids.shape[1] :] for prompt, row in zip(batch, out.tolist(), strict=True)]
    return documents
