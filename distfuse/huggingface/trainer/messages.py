"""Sends Python objects between the ranks' hosts, so that nothing waits for a GPU's queued work."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint


def from_all(own: Any, mesh: Mesh, what: str) -> dict[int, Any]:
    """Returns every rank's object, by rank. It is meant for small ones."""
    data, group = _pickled(own), _hosts(mesh, what)
    sizes = torch.empty(len(mesh.ranks), dtype=torch.int64, device="cpu")
    group.all_gather(sizes, sizes.new_tensor([len(data)]), what).wait()
    table = data.new_empty((len(sizes), int(sizes.max())))
    group.all_gather(
        table, torch.constant_pad_nd(data, (0, table.shape[1] - len(data))), what
    ).wait()
    return {rank: pickle.loads(row) for rank, row in zip(mesh.ranks, table.numpy())}


def from_first(own: Any, mesh: Mesh, what: str) -> Any:
    """Returns the object of the mesh's first rank."""
    data, group, first = _pickled(own), _hosts(mesh, what), mesh.ranks[0]
    size = torch.tensor([len(data)], device="cpu")
    group.broadcast(size, first, what).wait()
    is_first = Communicator.instance().rank() == first
    data = data if is_first else data.new_empty(int(size))
    group.broadcast(data, first, what).wait()
    return own if is_first else pickle.loads(data.numpy().data)


def _pickled(x: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(x)), dtype=torch.uint8)


def _hosts(mesh: Mesh, what: str) -> Any:
    communicator = Communicator.instance()
    communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(what), is_new=False)
    return communicator.groups([mesh.ranks], torch.device("cpu"))[0]
