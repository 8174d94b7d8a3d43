"""The most memory that tensors take at once."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Peak(TorchDispatchMode):
    """Counts the storages that operators create while it is active."""

    def __init__(self):
        super().__init__()
        self.known, self.now, self.bytes = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.known.update(x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, count):
        self.now += count
        self.bytes = max(self.bytes, self.now)


class Hollow(TorchDispatchMode):
    """Leaves out the arithmetic on large tensors, whose pages so stay untouched. Masks and positions remain real."""

    LARGE = 2**16

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_large = any(x.is_floating_point() and x.numel() > self.LARGE for x in inputs)
        if function.is_view or function is torch.ops.aten._unsafe_view.default or not is_large:
            return function(*args, **kwargs or {})
        if function is torch.ops.aten.index.Tensor:
            return function(args[0].new_zeros(()).expand_as(args[0]), args[1])
        if function._schema.is_mutable:
            return (kwargs or {}).get("out", args[0])
        args, kwargs = tree_map_only(torch.Tensor, lambda x: self.like(x, "meta"), (args, kwargs or {}))
        result = function(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, lambda x: self.like(x, "cpu"), result)

    def like(self, x, device):
        empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
        return empty.zero_() if device == "cpu" and (x.numel() <= self.LARGE or not x.is_floating_point()) else empty
