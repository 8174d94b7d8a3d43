"""vLLM's scheduler, with shorter chunks of a prompt as the cache fills.

Windowed heads hold a whole chunk until it is computed. With chunks of a fixed size, room for one would have to stay
free, and vLLM counts that room for every request.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from ..spec.paging import least_chunk
from .names import SCHEDULER


def _least_chunk(vllm_config: Any) -> int:
    return least_chunk(rule.window for groups in vllm_config.model_config.hf_swa.groups for rule, _ in groups)


def tokens_in_flight(vllm_config: Any) -> int:
    """The tokens being computed that a request must have room for, so that it can always go on."""
    if vllm_config.scheduler_config.scheduler_cls != SCHEDULER:
        return vllm_config.max_in_flight_tokens
    return min(vllm_config.max_concurrent_batches * _least_chunk(vllm_config), vllm_config.max_in_flight_tokens)


class Paced(Scheduler):
    def __init__(self, vllm_config: Any, kv_cache_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, kv_cache_config, **options)
        self.most_tokens: int = self.max_num_scheduled_tokens
        self.least_tokens = _least_chunk(vllm_config)
        # The steps in flight cannot give their blocks back yet, so each leaves enough for those after it.
        per_token = sum(1 / group.block_size for group in kv_cache_config.kv_cache_groups)
        self.blocks_per_token = per_token * (vllm_config.max_concurrent_batches + 1)

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        fitting = int(self.kv_cache_manager.block_pool.get_num_free_blocks() / self.blocks_per_token)
        others = max(len(self.running) - 1, 0)
        self.max_num_scheduled_tokens: int = min(max(fitting, self.least_tokens) + others, self.most_tokens)
        return super().schedule(*arguments, **options)


class AsyncPaced(Paced, AsyncScheduler):
    pass


def make_scheduler(vllm_config: Any, **options: Any) -> Paced:
    """vLLM settles whether scheduling is asynchronous after the plugin has named this."""
    return (AsyncPaced if vllm_config.scheduler_config.async_scheduling else Paced)(vllm_config, **options)
