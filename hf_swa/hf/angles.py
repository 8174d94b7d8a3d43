"""The wrapper around a patched model's rotary modules, which keeps their angles exact in an endless stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models.rotary import exact_angles
from ..runtime.attachment import Attachment
from ..runtime.call import HIGHEST
from . import overrides

ATTRIBUTE = "_hf_swa_angles"


class _Angles(NamedTuple):
    exact_from: int  # the first position whose angles we compute
    table: str  # as in `RotarySpec`
    switches: bool  # its frequencies depend on the highest position that it is given


def install(base: Any, attachment: Attachment) -> None:
    for rotary in attachment.spec.rotaries:
        module = base.get_submodule(rotary.module)
        vars(module)[ATTRIBUTE] = _Angles(attachment.exact_from, rotary.table, attachment.spec.rope_switch is not None)
        overrides.install(module, "forward", _forward)
        overrides.install(module, "_replicate_for_data_parallel", overrides.replicate)


def remove(base: Any, attachment: Attachment) -> None:
    for rotary in attachment.spec.rotaries:
        module = base.get_submodule(rotary.module)
        vars(module).pop(ATTRIBUTE, None)
        overrides.remove_all(module)


def _forward(module: Any, forward: Callable[..., Any], /, position_ids: Tensor, **kwargs: Any) -> Any:
    """The module's float32 product of position and frequency is off by a radian at 2**24.

    For a late token it is asked for position 0, whose values hold its scale; they are turned from there.
    """
    angles = getattr(module, ATTRIBUTE, None)
    highest = None if torch.compiler.is_compiling() else HIGHEST.get()
    if angles is None or (highest is not None and highest < angles.exact_from and not angles.switches):
        return forward(position_ids=position_ids, **kwargs)
    late = position_ids * (position_ids >= angles.exact_from)
    if angles.switches:  # a chunk of a long prompt takes the whole prompt's frequencies
        last = torch.zeros_like(position_ids[..., :1]) + (position_ids.max() if highest is None else highest)
        table = forward(position_ids=torch.cat([position_ids - late, last], -1), **kwargs)
        table = table[..., :-1, :] if isinstance(table, Tensor) else tuple(x[..., :-1, :] for x in table)
    else:
        table = forward(position_ids=position_ids - late, **kwargs)
    name = "inv_freq" if hasattr(module, "inv_freq") else f"{kwargs.get('layer_type')}_inv_freq"
    late = (late[0] if late.ndim == 3 else late).long().unsqueeze(-1)
    turn = exact_angles(getattr(module, name).to(table[0].device, torch.float32), late.to(table[0].device))
    if angles.table == "complex":
        return table * torch.polar(torch.ones_like(turn), turn)
    if angles.table != "once":
        turn = torch.cat([turn, turn], -1) if angles.table == "halves" else turn.repeat_interleave(2, -1)
    cos, sin = table
    return (cos * turn.cos()).to(cos.dtype), torch.addcmul(sin, cos, turn.sin()).to(sin.dtype)
