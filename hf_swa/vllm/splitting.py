"""Replacing each of a model's `Attention` modules by one for each rule of its heads."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import extract_layer_index

from ..errors import UnsupportedError
from ..spec.paging import plan_groups
from ..spec.ranks import place
from ..spec.serving import FIXED_SHARDS
from .slots import Slot, SlotMaker

# These loaders hand a projection its whole weight.
WHOLE_WEIGHTS = {"auto", "dummy", "fastsafetensors", "hf", "runai_streamer", "safetensors"}


class SplitAttention(nn.Module):
    """Takes and gives [tokens, heads x width], as `Attention` does."""

    def __init__(self, parts: Sequence[tuple[tuple[int, ...], Slot]]) -> None:
        super().__init__()
        heads, slots = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
        self.slots, self.sizes, order = nn.ModuleList(slots), list(map(len, heads)), sum(heads, ())
        self.is_interleaved = list(order) != sorted(order)
        self.order: Tensor
        self.inverse: Tensor
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.register_buffer("inverse", self.order.argsort(), persistent=False)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(self.slots) == 1:
            return self.slots[0](query, key, value)
        inputs = [x.unflatten(1, (sum(self.sizes), -1)) for x in (query, key, value)]
        pieces = [(x.index_select(1, self.order) if self.is_interleaved else x).split(self.sizes, 1) for x in inputs]
        outputs = [slot(*(x[n].flatten(1) for x in pieces)) for n, slot in enumerate(self.slots)]
        out = torch.cat(outputs, 1)
        return out.view(inputs[0].shape).index_select(1, self.inverse).flatten(1) if self.is_interleaved else out


def split_attention(model: Any, vllm_config: Any) -> None:
    served, rank = vllm_config.model_config.hf_swa, get_tensor_model_parallel_rank()
    owners = {
        extract_layer_index(child.layer_name): (owner, name)
        for owner in model.modules()
        for name, child in owner.named_children()
        if isinstance(child, Attention)
    }
    stock = [getattr(*owners[layer]) for layer in sorted(owners)]
    placement = place(served.groups, vllm_config.parallel_config.tensor_parallel_size, _may_move_shards(vllm_config))
    if [x.num_kv_heads for x in stock] != [sum(len(x.heads) for x in groups) for groups in placement.layers[rank]]:
        raise UnsupportedError("vLLM's model has other attention layers than the one that the pattern was made for")
    for attention in stock:
        del vllm_config.compilation_config.static_forward_context[attention.layer_name]

    rooms = placement.slots()
    makers = {rule: SlotMaker(rule, stock, vllm_config) for rule in rooms}
    demands = [makers[rule].demand(sizes) for rule, sizes in rooms.items()]
    parts = defaultdict(list)
    for number, group in enumerate(plan_groups(demands, vllm_config.model_config.max_model_len)):
        tenants, make = placement.tenants(rank, group.rule), makers[group.rule].for_group(group.block)
        for slot in group.slots:
            name, room = f"hf_swa.group_{number}.{slot}", rooms[group.rule][slot]
            if slot < len(tenants):
                layer, heads = tenants[slot]
                parts[layer].append((heads, make(name, room, len(heads), layer)))
            else:  # another rank uses it
                make(name, room, room, 0)
    for layer, (owner, name) in owners.items():
        setattr(owner, name, SplitAttention(parts[layer]))
        _take_shard(owner, placement.shards[layer][rank])


def _may_move_shards(vllm_config: Any) -> bool:
    """Not where anything but the projections themselves goes by the rank."""
    gathers = vllm_config.lora_config is not None and vllm_config.lora_config.fully_sharded_loras
    is_fixed = vllm_config.model_config.hf_config.model_type in FIXED_SHARDS
    return not (is_fixed or gathers) and vllm_config.load_config.load_format in WHOLE_WEIGHTS


def _take_shard(owner: nn.Module, shard: int) -> None:
    """The projections then load that shard of their weights, quantized or not, and of any LoRA adapter."""
    for module in owner.modules():
        if isinstance(module, LinearBase) and module.tp_size > 1:
            module.tp_rank = shard
            module.update_param_tp_status()
