"""distfuse's pytest fixtures.

pytest loads this in every project of an environment, so it stands outside the package, whose import
takes seconds. It loads the package only for tests that use it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from distfuse import Communicator, DeviceMesh


@pytest.fixture(scope="session")
def distfuse_communicator() -> Communicator:
    """`communicator`, by a name that no other project's fixture has."""
    from distfuse import Communicator

    return Communicator.instance()


@pytest.fixture(scope="session")
def communicator(distfuse_communicator: Communicator) -> Communicator:
    """This rank's distfuse.Communicator."""
    return distfuse_communicator


@pytest.fixture
def mesh(distfuse_communicator: Communicator, request: pytest.FixtureRequest) -> DeviceMesh:
    """A distfuse.DeviceMesh of all ranks, along one axis "x".

    An indirect parameter such as {"dp": 2, "tp": -1} gives other axes, where -1 takes the ranks
    that are left. The test is skipped if the job does not have that shape.
    """
    import torch

    from distfuse import DeviceMesh

    axes, size = getattr(request, "param", {"x": -1}), distfuse_communicator.size()
    extents = list(axes.values()) if isinstance(axes, Mapping) else []
    fixed = [extent for extent in extents if type(extent) is int and extent > 0]
    if not extents or [extent for extent in extents if extent not in fixed] not in ([], [-1]):
        raise ValueError(
            f"The mesh fixture's parameter maps axis names to positive sizes, of which one may be "
            f"-1, as in {{'dp': 2, 'tp': -1}}. {axes!r} does not."
        )
    if size % math.prod(fixed) if -1 in extents else size != math.prod(fixed):
        pytest.skip(f"a job of size {size} does not make the mesh {axes}")
    return DeviceMesh(torch.arange(size, device="cpu").reshape(extents), names=tuple(axes))


@pytest.hookimpl(trylast=True)  # after tests have been deselected
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    if any("distfuse_communicator" in getattr(item, "fixturenames", ()) for item in items):
        session.config.pluginmanager.import_plugin("distfuse.pytest_plugin")
    elif "distfuse.runtime" in sys.modules:
        from distfuse.pytest_plugin import stand_by

        stand_by(session)
