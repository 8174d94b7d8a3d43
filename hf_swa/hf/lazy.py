"""Importing a module as soon as another one has been, so that `import hf_swa` need not load Transformers."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower, self.is_searching = trigger, follower, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self.trigger or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        execute = spec.loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(self.follower)

        spec.loader.exec_module = execute_and_follow
        return spec


def import_after(trigger: str, follower: str) -> None:
    if trigger in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, follower))
