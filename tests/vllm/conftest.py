import functools
import importlib.util
import os

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # an engine in this process starts in a second or two
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny patched model."""
    from .engines import save_checkpoint

    @functools.cache
    def make(family="llama", pattern=None, **config):
        return save_checkpoint(tmp_path_factory.mktemp(family), family, pattern, **config)

    return make
