"""Running on fake CUDA tensors, which have shapes, dtypes and devices but no memory, and counting what they would take.

Integers and booleans keep real values on the side, so that the host can read a mask or a count.
"""

import contextlib
import ctypes
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from hf_swa.kernels import flash, operators

aten = torch.ops.aten
OURS = {
    torch.ops.hf_swa.attend.default: operators.attend,
    torch.ops.hf_swa.attend_backward.default: operators.attend_backward,
}


def _is_exact(x):
    return not (x.is_floating_point() or x.is_complex())


def _real(x):
    if not isinstance(x, FakeTensor):
        return torch.device("cpu") if isinstance(x, torch.device) else x
    if "known" not in vars(x):
        x.known = torch.zeros(x.shape, dtype=x.dtype)
    return x.known


class Card(TorchDispatchMode):
    """`calls` names every operator, `reads` counts transfers to the host, and `peak` is the most bytes alive."""

    def __init__(self):
        super().__init__()
        self.calls, self.reads, self.alive, self.peak, self.storages = [], 0, 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func is aten.lift_fresh.default:  # fresh host data, which would become a fake constant
            return args[0]
        self.calls.append(func.__name__.split(".")[0])
        with self:
            if func in OURS:  # their code for CUDA, where a fake tensor would get the fake rule
                return OURS[func]._init_fn(*args, **kwargs)
            if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # within those
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_card = any(x.is_cuda for x in tensors)
        target = kwargs.get("device") or torch.device("cuda" if on_card else "cpu")
        is_read = on_card and (target.type == "cpu" or func in (aten._local_scalar_dense.default, aten.equal.default))
        self.reads += is_read
        if is_read or (target.type == "cpu" and not any(isinstance(x, FakeTensor) for x in tensors)):
            with unset_fake_temporarily():
                return func(*tree_map(_real, args), **tree_map(_real, kwargs))
        if func is aten._to_copy.default and not isinstance(args[0], FakeTensor):  # it would really be sent
            out = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=target)
        else:
            out = func(*args, **kwargs)
        results = [x for x in tree_leaves(out) if isinstance(x, FakeTensor)]
        if all(map(_is_exact, tensors + results)):
            with unset_fake_temporarily():
                values = func(*tree_map(_real, args), **tree_map(_real, kwargs))
            for x, value in zip(results, tree_leaves(values), strict=False):
                x.known = value
        for x in results:
            self._count(x.untyped_storage())
        return out

    def _count(self, storage):
        if storage not in self.storages:
            self.storages.add(storage)
            self.alive += storage.nbytes()
            self.peak = max(self.peak, self.alive)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.alive -= size

    def clear(self):
        """Returns the bytes alive."""
        self.calls, self.reads, self.peak = [], 0, self.alive
        return self.alive


@contextlib.contextmanager
def _device_guard():
    """Indexing asks for the device's guard, and a CPU build has none for CUDA. The meta device's does nothing."""
    library = Path(torch.__file__).parent / "lib/libc10.so"
    if not library.exists():
        pytest.skip("fake CUDA tensors are set up for Linux")
    guards = (ctypes.c_void_p * 20).in_dll(ctypes.CDLL(library), "_ZN3c104impl26device_guard_impl_registryE")
    cuda, meta = (int(each) for each in (torch.autograd.DeviceType.CUDA, torch.autograd.DeviceType.Meta))
    own, guards[cuda] = guards[cuda], guards[meta]
    try:
        yield
    finally:
        guards[cuda] = own


def _fused_sdpa(q, k, v, mask, dropout, *, is_causal, scale, enable_gqa):
    """A CPU build has none of the code that would choose a fused kernel."""
    if mask is None and q.dtype in flash.DTYPES:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, scale=scale)[0]
    assert not enable_gqa  # or a card too would form all the scores
    return aten._scaled_dot_product_efficient_attention(q, k, v, None, False, dropout, is_causal, scale=scale)[0]


@contextlib.contextmanager
def card():
    has_flash = mock.patch.object(flash, "runs_on", lambda device: device.type == "cuda")
    sdpa = mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_sdpa)
    with has_flash, sdpa, _device_guard(), FakeTensorMode(allow_non_fake_inputs=True), Card() as mode, torch.no_grad():
        yield mode
