import contextlib
import functools
import gc
import json
import os
import random

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=600, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--flash", action="store_true", help="take the CUDA path, with a stand-in for the flash kernel")


@pytest.fixture(autouse=True, scope="session")
def _flash_everywhere(request):
    from .flash_stand_in import on_the_cpu

    with on_the_cpu(also=[torch.float32]) if request.config.getoption("--flash") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The commands collect garbage between models, which takes 0.4 s if it has to walk the libraries' objects."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a tiny chat model of a family, with its tokenizer."""
    from .tiny import save_tiny

    return functools.cache(
        lambda family="llama", **options: save_tiny(tmp_path_factory.mktemp(family), family, **options)
    )


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(" ".join(rng.choices(["the", "sun", "is", "over", "a", "wide", "river", "today."], k=2000)))
    return path


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chat.jsonl"
    turns = [[("user", f"Say word {i} of the list, please."), ("assistant", "It is the river.")] for i in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in Hub that this process is logged in to, with an empty download cache."""
    from huggingface_hub import constants, hf_api

    from .hub_stand_in import TOKEN, serve

    with serve() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in {**settings, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
