"""Checking tensors, also where their values must not be read."""

import torch
from torch import Tensor


def require(ok: Tensor, may_read: bool, error: type[Exception], message: str) -> None:
    """Unless the host `may_read`, the device makes the check, and a GPU reports a failure as its own assertion."""
    if torch.compiler.is_compiling():
        torch._assert_async(ok.all(), message)
    elif may_read:
        if not ok.all():
            raise error(message)
    else:
        try:
            torch._assert_async(ok.all(), message)
        except RuntimeError:
            raise error(message) from None
