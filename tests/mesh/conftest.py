"""Fixtures for the tests of sharded definitions."""

import pytest

import distfuse as df


@pytest.fixture(params=[2, 4, pytest.param(None, marks=pytest.mark.mpi, id="real")])
def tp(request, monkeypatch):
    """A mesh of all ranks along "tp". The test runs on each: simulated, or under mpirun."""
    if ranks := request.param:
        body = request.node.obj

        def simulated(**fixtures):
            df.simulate(lambda: body(**fixtures), ranks=ranks)

        monkeypatch.setattr(request.node, "obj", simulated)
    return df.DeviceMesh(range(ranks or df.Communicator.instance().size()), ["tp"])


@pytest.fixture
def peer_memory(monkeypatch, new_plans):
    monkeypatch.setenv("DISTFUSE_PEER", "1")
