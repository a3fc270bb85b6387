"""Fixtures for every test."""

import gc
import logging
import os
import sys
import tempfile

import pytest
import torch

from distfuse import FusionCache
from distfuse.runtime.comm.communicator import Communicator
from tests.startup import sitecustomize

pytest_plugins = ["distfuse.pytest_plugin"]

# Otherwise pytest gives this logger a handler, and Dynamo spends time describing each step to it.
logging.getLogger("torch.__trace").propagate = True

# CPython keeps frames in 16 KiB chunks, and maps and unmaps one whenever the stack crosses a
# boundary, as Dynamo's deep calls keep doing. A frame of over 512 KiB gets a chunk of 1 MiB, whose
# rest then holds all of a test's calls.
pytest.Function.runtest.__code__ = pytest.Function.runtest.__code__.replace(co_stacksize=2**16)


@pytest.fixture(autouse=True)
def seed():
    """Every rank draws the same numbers, whichever tests ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Spares later collections, and the one at exit, the graphs that a file's tests have cached."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["torch", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "emulator":
        monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    else:
        monkeypatch.delenv("DISTFUSE_BACKEND", raising=False)
    return request.param


@pytest.fixture
def device(backend):
    return Communicator.instance().device if backend == "cuda" else torch.device("cpu")


@pytest.fixture
def library_attention(monkeypatch):
    """Attention runs in PyTorch's kernels on a GPU too."""
    monkeypatch.setenv("DISTFUSE_ATTENTION", "library")


@pytest.fixture
def new_plans():
    """For a test that changes how plans are made: it finds none cached, and leaves none."""
    FusionCache.reset()
    yield
    FusionCache.reset()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Nothing is cached, in memory or in the cache directory, which it returns."""
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path / "cache"))
    FusionCache.reset()
    yield tmp_path / "cache"
    FusionCache.get(max_fusions=16384).reset()


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def pytest_sessionstart(session):
    """Sets the suite's own cache and startup file. It precedes collection, which may record."""
    if not hasattr(session.config, "workerinput"):  # xdist's workers inherit the variables
        path = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        directory = tempfile.TemporaryDirectory(prefix="distfuse-tests-")
        os.environ["DISTFUSE_CACHE_DIR"] = directory.name
        session.config.add_cleanup(directory.cleanup)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests of time-outs and failures mostly wait."""
    return (yield) + 1


def pytest_runtest_setup(item):
    for slow in () if os.environ.get("SLOW_TESTS") else item.iter_markers("slow"):
        ranks = slow.kwargs.get("ranks")
        if ranks is None or ranks == Communicator.instance().size():
            pytest.skip("slow: set SLOW_TESTS=1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
