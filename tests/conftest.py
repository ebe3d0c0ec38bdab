import os
import random
import re
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("NO_GCE_CHECK", "true")
# Test processes run side by side, on tensors too small to gain from threads.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling is most of the time.

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


_LOADS_KERAS = re.compile(
    r"^(from|import) (keras|keras_hub|tensorflow\w*|jax|support|pinned|stored|zoo|hub_tasks)\b",
    re.M,
)
_CORE = ("bounds", "data", "losses", "certificates", "guarantees", "cli")


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="run the core's tests that need no Keras")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core") and collection_path.match("test_*.py"):
        is_core = collection_path.parent.name in _CORE
        return not is_core or bool(_LOADS_KERAS.search(collection_path.read_text()))
    return None


@pytest.fixture(autouse=True, scope="session")
def _tensors_as_on_a_gpu():
    """Tests may hand any PyTorch tensor to NumPy. The library may hand over none, as on a GPU."""
    if os.environ.get("KERAS_BACKEND") != "torch":
        return
    import torch

    def convert(tensor, dtype=None, copy=None):
        caller = sys._getframe(1)
        while caller.f_globals["__name__"].startswith(("numpy", "scipy")):
            caller = caller.f_back
        assert not caller.f_globals["__name__"].startswith("keras_pacbayes"), "Use `as_array`."
        return np.array(tensor.detach().numpy(), dtype)

    torch.Tensor.__array__ = convert


@pytest.fixture(autouse=True)
def _own_folder(tmp_path_factory, monkeypatch):
    """The command keeps its record of tries in the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def _seeded(pytestconfig):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)
    yield
    if keras := sys.modules.get("keras"):
        keras.config.set_dtype_policy("float32")
    if pytestconfig.getoption("core"):
        assert not {"keras", "tensorflow"} & sys.modules.keys(), (
            "This or an earlier test loaded it."
        )
