"""Fixtures for the tests of PyTorch programs."""

import pytest
import torch

import distfuse as df

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def real_device(request, monkeypatch):
    """The CPU or a GPU, for tests with too many kernels to emulate. It turns TF32 off in cuDNN."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return df.Communicator.instance().device if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def mesh_of(communicator):
    """A mesh of all ranks. Tracing is slow, so a test runs only in the job of its own size."""

    def mesh_of(dp=1, tp=1):
        if dp * tp != communicator.size():
            pytest.skip(f"needs {dp * tp} ranks")
        return df.DeviceMesh(torch.arange(dp * tp).view(dp, tp), ("dp", "tp"))

    return mesh_of


@pytest.fixture
def compile():
    """`torch.compile` with our backend. The function that it returns has `plans`."""
    torch.compiler.reset()

    def compile(function, **options):
        plans = []
        compiled = torch.compile(
            function, backend="distfuse", options={"explain": plans.append}, **options
        )
        compiled.plans = plans
        return compiled

    return compile
