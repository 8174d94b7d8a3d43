"""A model's twin: its own code at its own sizes, with made-up weights that take no memory and little time."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RANK = 16
CHUNK = 8  # for a state-space scan, whose memory grows with the square of its chunk


@functools.cache
def _noise() -> Tensor:
    return torch.randn(2**20, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Normal values, the same for the same arguments. They must not be written to."""
    count, start = math.prod(shape), seed * 7919 % 2**16
    pool = _noise() if start + count <= len(_noise()) else _noise().repeat(count // len(_noise()) + 2)
    return pool[start : start + count].view(shape)


def _product(x: Tensor, width: int, seed: int) -> Tensor:
    inner = x.float() @ noise(x.shape[-1], RANK, seed=seed)
    return (inner / (2 * math.sqrt(x.shape[-1] * RANK))) @ noise(RANK, width, seed=seed + 1)


class Hollow(Tensor):
    """A matrix of one stored value. A product with it is one with a random matrix of low rank."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            operands: list[Any] = [*args[name == "addmm" :], None, None]  # addmm takes its bias first
            x, weight = operands[:2]
            if isinstance(weight, Hollow) and type(x) is Tensor:
                seed = weight.data_ptr() - _noise().data_ptr()
                if function is F.embedding:
                    return noise(251, RANK, seed=seed)[x % 251] @ noise(RANK, weight.shape[1], seed=seed + 1) / 4
                if function is F.linear:
                    return _product(x, weight.shape[0], seed)
                if name in ("addmm", "bmm", "matmul", "__matmul__"):
                    return _product(x, weight.shape[-1], seed)
            result = function(*args, **kwargs)
            is_view = isinstance(result, Tensor) and result.ndim > 1 and not any(result.stride()[-2:])
            return result.as_subclass(Hollow) if is_view and not isinstance(result, Hollow) else result


def build_twin(make: Callable[[Any], Any], config: Any) -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    text = config.get_text_config()
    config.return_dict = text.return_dict = True
    for name in {"chunk_size", "mamba_chunk_size"} & set(vars(text)):
        setattr(text, name, CHUNK)
    with torch.device("meta"):
        twin = make(config).eval()
    _fill(twin, twin)
    _run_once_for_each_kind(twin)
    return twin


def _fill(module: nn.Module, owner: Any, seed: int = 0) -> int:
    """Buffers are as the model initializes them, and weights are made up."""
    owner = module if hasattr(module, "_init_weights") else owner
    if buffers := dict(module.named_buffers(recurse=False, remove_duplicate=False)):
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        owner._init_weights(module)
    for child in module.children():
        seed = _fill(child, owner, seed)
    for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
        seed += 1
        if weight.ndim > 1 and (isinstance(module, nn.Embedding | nn.Linear) or min(weight.shape[-2:]) > 8):
            made: Tensor = _noise()[seed].expand(weight.shape).as_subclass(Hollow)
        else:
            made = 0.7 + 0.2 * noise(*weight.shape, seed=seed)
        module._parameters[name] = made  # type: ignore[assignment]
    return seed


def _is_mixer(module: nn.Module) -> bool:
    """Whether it is a state-space or linear-attention layer."""
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and any(name.endswith("A_log") for name, _ in module.named_parameters())


def _run_once_for_each_kind(twin: nn.Module) -> None:
    """Experts and mixers are slow. Each gives the output of the first of its kind, which alone runs."""
    outputs: dict[Any, Any] = {}

    def keep(kind: Any, _module: Any, _arguments: Any, output: Any) -> None:
        outputs[kind] = copy.deepcopy(output)

    for module in twin.modules():
        if _is_mixer(module) or type(module).__name__.endswith("Experts"):
            kind = type(module), *(weight.shape for weight in module.parameters())
            if kind in outputs:
                module.forward = functools.partial(lambda kind, /, *_, **__: copy.deepcopy(outputs[kind]), kind)
            else:
                outputs[kind] = None
                module.register_forward_hook(functools.partial(keep, kind))


def bypass_mixers(twin: nn.Module) -> None:
    """For runs of single tokens, each of which a mixer would pad to a whole chunk."""
    for module in filter(_is_mixer, twin.modules()):
        module.forward = lambda hidden_states, *_, **__: hidden_states
