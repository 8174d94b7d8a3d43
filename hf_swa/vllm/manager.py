"""The blocks of windowed heads: those behind the window go back to the pool, and those with the sinks stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from ..spec.paging import blocks_held
from ..spec.pattern import Rule


class SinkWindowManager(SlidingWindowManager):
    @dataclass(frozen=True)
    class Params(SlidingWindowManager.Params):
        sinks: int = 0
        in_flight: int = 0  # the tokens being computed that a request must always have room for

        def sink_blocks(self, block: int) -> int:
            return -(-self.sinks // block)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        params = self.manager_config.params
        self.num_retained_tokens, self.kept = params.sliding_window - 1, params.sink_blocks(self.block_size)

    @classmethod
    def sliding_window_reach(cls, config: Any) -> int:
        """No limit. Given one, a worker blanks the block table before it, sinks and all."""
        return 0

    @classmethod
    def max_admission_blocks(cls, config: Any, block_size: int, max_in_flight_tokens: int, max_model_len: int) -> int:
        params = config.params
        return blocks_held(Rule(params.sliding_window, params.sinks), block_size, max_model_len, params.in_flight)

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        super()._remove_blocks_in_range(request_id, max(first_block, self.kept), last_block)

    @classmethod
    def reachable_block_mask(cls, start_block: int, end_block: int, **options: Any) -> list[bool] | None:
        """Which blocks the prefix cache stores."""
        mask = super().reachable_block_mask(start_block, end_block, **options)
        kept = options["manager_config"].params.sink_blocks(options["block_size"])
        return mask and [is_stored or number < kept for number, is_stored in enumerate(mask, start_block)]

    @classmethod
    def find_longest_cache_hit(cls, block_hashes: Any, max_length: int, **options: Any) -> tuple[Any, int]:
        """A prefix is of use only as far as its sinks are there too."""
        pool, block, groups = options["block_pool"], options["block_size"], options["kv_cache_group_ids"]
        hashes, sinks = resolve_block_hashes(block_hashes, pool.hash_block_size, block), []
        for number in range(min(options["manager_config"].params.sink_blocks(block), max_length // block)):
            if not (found := pool.get_cached_block(hashes[number], groups)):
                max_length = number * block
                break
            sinks.append(found)
        hits, length = super().find_longest_cache_hit(block_hashes, max_length, **options)
        for number, found in enumerate(sinks[: length // block]):
            for blocks, sink in zip(hits, found, strict=True):
                blocks[number] = sink
        return hits, length

    def _skipped_sinks(self, hit: Sequence[Any], tokens: int) -> list[Any]:
        """The blocks of a prefix that the stock manager would leave out, and that we need."""
        return list(hit[: min(self.kept, self.get_num_skipped_tokens(tokens) // self.block_size)])

    def get_num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, hit: Sequence[Any], computed: int, *arguments: Any, **options: Any
    ) -> int:
        count = super().get_num_blocks_to_allocate(request_id, num_tokens, hit, computed, *arguments, **options)
        return count + self._get_num_evictable_blocks(self._skipped_sinks(hit, computed))

    def add_local_computed_blocks(self, request_id: str, hit: Sequence[Any], local: int, external: int) -> None:
        super().add_local_computed_blocks(request_id, hit, local, external)
        sinks = self._skipped_sinks(hit, local + external)
        self.block_pool.touch(sinks)
        self.req_to_blocks[request_id][: len(sinks)] = sinks
