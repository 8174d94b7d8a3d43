"""Wrapping methods of one instance, in a way that survives `copy.deepcopy` and pickling and comes off again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def _absent(*_: Any, **__: Any) -> None:
    """The original of a method that Transformers looks for, and that the class lacks."""


class Override:
    """Calls `wrapper(instance, original_method, *args, **kwargs)`, and looks like the original to `inspect`."""

    def __init__(self, instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.instance, self.name, self.wrapper = instance, name, wrapper
        self.shadowed = vars(instance).get(name)
        # Wrappers of forward get every argument by name. A compiler could not follow `inspect` in a call.
        self.parameter_names = tuple(self.__signature__.parameters) if name.endswith("forward") else None

    @property
    def original(self) -> Callable[..., Any]:
        if self.shadowed is not None:
            return self.shadowed
        return functools.partial(getattr(type(self.instance), self.name, _absent), self.instance)

    @property
    def __signature__(self) -> inspect.Signature:
        """With the wrapper's own keyword-only parameters added."""
        original = self.shadowed or getattr(type(self.instance), self.name, _absent).__get__(self.instance)
        signature, own = inspect.signature(original), inspect.signature(self.wrapper).parameters.values()
        added = [each for each in own if each.kind is each.KEYWORD_ONLY and each.name not in signature.parameters]
        return signature.replace(
            parameters=sorted([*signature.parameters.values(), *added], key=lambda each: each.kind)
        )

    @property
    def __code__(self) -> Any:
        """`torch.export` reads the name and the line of `forward` from it."""
        return self.wrapper.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.parameter_names is None:
            return self.wrapper(self.instance, self.original, *args, **kwargs)
        return self.wrapper(self.instance, self.original, **dict(zip(self.parameter_names, args)), **kwargs)  # noqa: B905


def install(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if name == "forward" and "_old_forward" in vars(instance):
        name = "_old_forward"  # inside accelerate's device hook, which may be removed or replaced later
    current = vars(instance).get(name)
    if not (isinstance(current, Override) and current.wrapper is wrapper):
        vars(instance)[name] = Override(instance, name, wrapper)


def remove_all(instance: Any) -> None:
    """Take off the overrides that are outermost. One that something else has wrapped must do nothing by itself."""
    for name, value in list(vars(instance).items()):
        if isinstance(value, Override):
            if value.shadowed is None and name == value.name:
                del vars(instance)[name]
            else:
                vars(instance)[name] = value.shadowed or getattr(type(instance), value.name).__get__(instance)


def replicate(instance: Any, original: Callable[[], Any]) -> Any:
    """For `DataParallel`, whose shallow copies would otherwise call the module on the first device."""
    replica = original()
    for name, value in vars(instance).items():
        if isinstance(value, Override) and value.name == name:
            vars(replica)[name] = override = object.__new__(Override)
            vars(override).update(vars(value), instance=replica, shadowed=None)
    return replica
