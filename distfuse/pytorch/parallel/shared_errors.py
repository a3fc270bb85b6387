"""Raises on every rank an error that only some meet, such as a missing file or a full disk.

Otherwise a script that catches the error would leave the other ranks waiting in a collective.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator

import torch

from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Mesh
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint, name_ranks, summary


@contextlib.contextmanager
def raising_on_every_rank(mesh: Mesh, what: str) -> Iterator[None]:
    """Waits for all ranks at the end of the block. If any has raised, all raise the first's error.

    The block itself must not communicate.
    """
    own = None
    try:
        yield
    except Exception as error:
        own = error
    communicator = Communicator.instance()
    call, device = f"{what}, which every rank must call", communicator.device
    communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(call), is_new=True)
    (group,) = communicator.groups([mesh.ranks], device)
    data = b"" if own is None else _pickled(own)
    sizes = torch.empty(len(mesh.ranks), 1, dtype=torch.int64, device=device)
    group.all_gather(sizes, torch.tensor([len(data)], device=device), what).wait()
    failed = {rank: size for rank, size in zip(mesh.ranks, sizes.flatten().tolist()) if size}
    if not failed:
        return
    first = min(failed)
    padded = bytearray(data.ljust(failed[first])[: failed[first]])
    sent = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    group.broadcast(sent, first, what).wait()
    shared: Exception = pickle.loads(sent.cpu().numpy().tobytes())
    if own is not None and repr(own) == repr(shared):
        shared = own  # which has its traceback
    shared.add_note(f"{what} failed on {name_ranks(failed)}.")
    if shared is own:
        raise shared
    raise shared from own


def _pickled(error: Exception) -> bytes:
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:  # Some errors hold a connection, or cannot be rebuilt from their arguments.
        kind = OSError if isinstance(error, OSError) else DistfuseError
        data = pickle.dumps(kind(summary(error)))
    return data
