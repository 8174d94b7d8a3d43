"""The work that a job has left, in sizes: all that its memory and its time depend on."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A count of 0 stands for a stage that is done, or not needed. Fields that are flags have the flags' names."""

    config: Any
    dtype: str
    load_in_4bit: bool = False
    unaffected: int = 0  # window + sinks

    documents: int = 0
    document_length: int = 0

    calibration_steps: int = 0
    calibration_length: int = 0

    screening: tuple[tuple[int, float], ...] = ()  # a search's readings, as (length, how many)
    finalists: int = 1  # the most patterns that are trained

    steps: int = 0
    train_length: int = 0
    accumulation: int = 1
    distills: bool = True
    lora_rank: int = 0
    lora_targets: list[str] | None = None
    gradient_checkpointing: bool | None = None
    shards: int = 1  # the processes that share the weights in training
    saves: bool = False

    sides: tuple[Any, ...] = ()  # the config of each model to evaluate
    lengths: tuple[int, ...] = ()
    readings: float = 0  # how often the grid has each model read each length
    passes: tuple[tuple[int, float], ...] = ()  # further readings, as (length, how many)
    decoded: int = 0  # tokens of greedy replies
    prompt_length: int = 0  # of the longest of the user's prompts, with its reply
    text_length: int = 0
    stream_length: int | None = None
    max_length: int = 0  # of lm-eval's samples
    task_batch_size: int = 1

    @property
    def stream(self) -> int:
        """The tokens of the perplexity by position."""
        return min(self.stream_length or 2 * max(self.lengths), self.text_length)
