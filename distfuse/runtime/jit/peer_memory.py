"""Decides which of a mesh's axes use peer memory for their collectives, and which use NCCL.

`connect` does so once for each mesh, before the mesh's first call is planned. By default, an axis
gets peer memory only if each of its groups has NVLink throughout, and passes `peer_self_test`. All
ranks of the mesh then agree on the outcome, which `available` gives to the planner.

DISTFUSE_PEER=0 turns it off. DISTFUSE_PEER=1 needs no NVLink, and raises instead of falling back.
A definition that has `wanted` peer memory is treated as under DISTFUSE_PEER=1, unless that is 0.
"""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterator, Sequence

import torch

from distfuse.cost_model import link_along
from distfuse.hardware import Hardware
from distfuse.ir.environment import mode_from
from distfuse.ir.errors import CommunicatorError, DistfuseError
from distfuse.ir.placement import Mesh
from distfuse.planner.passes.peer_collectives import NO_PEER_MEMORY, PeerMemory
from distfuse.runtime.backends.choice import Backend, backend_for
from distfuse.runtime.comm.arena import MAX_MEMBERS, Arena, Refusal
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint, name_ranks
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.jit.peer_self_test import passes_self_test

_ARENA_MB, _MAX_ARENA_MB = 64, 2048
_OUTCOMES = (None, *Refusal)

_Decision = dict[int, Refusal | None]  # for each axis of several ranks
_decisions = weakref.WeakKeyDictionary[Communicator, dict[tuple[Mesh, Backend, str], _Decision]]()


def setting(wanted: bool | None = None) -> str:
    """Returns the variables that all ranks must have alike, as text for the desync check."""
    return f"DISTFUSE_PEER={_mode(wanted)} DISTFUSE_PEER_MB={_half_bytes() >> 19}"


def available(
    meshes: Sequence[Mesh], device: torch.device, wanted: bool | None = None
) -> PeerMemory:
    """Returns what a call may plan with. It contacts no other rank."""
    if not meshes or wanted is False:
        return NO_PEER_MEMORY
    outcomes = {(mesh, a): x for mesh in meshes for a, x in _outcomes(mesh, device, wanted)}
    if not outcomes:
        return NO_PEER_MEMORY
    axes = frozenset(axis for axis, refusal in outcomes.items() if refusal is None)
    refusals = tuple((axis, refusal.value) for axis, refusal in outcomes.items() if refusal)
    return PeerMemory(axes, _half_bytes(), refusals)


def expected(mesh: Mesh, hardware: Hardware) -> PeerMemory:
    """Returns what `available` would give on that hardware, if every self-test passed."""
    axes = frozenset(
        (mesh, axis)
        for axis, ranks in enumerate(mesh.shape)
        if 1 < ranks <= MAX_MEMBERS and link_along(hardware, mesh, axis) == hardware.intra_node
    )
    return PeerMemory(axes, _half_bytes()) if axes and _mode() != "0" else NO_PEER_MEMORY


def connect(meshes: Sequence[Mesh], device: torch.device, wanted: bool | None = None) -> None:
    """Sets up the meshes that this rank is in and that are new. Their other ranks must call it."""
    if not meshes or not _is_tried(device, wanted):
        return
    if (backend := backend_for(device)) is Backend.TORCH:
        return
    communicator = Communicator.instance()
    decisions = _decisions.setdefault(communicator, {})
    for mesh in (mesh for mesh in meshes if communicator.rank() in mesh.ranks):
        if (key := (mesh, backend, setting(wanted))) not in decisions:
            decisions[key] = _decide(communicator, mesh, device, wanted)
        for axis, refusal in decisions[key].items():
            if refusal and refusal is not Refusal.TOO_LARGE and _mode(wanted) == "1":
                cause = "The backend is cuda" if wanted else "DISTFUSE_PEER is 1"
                raise CommunicatorError(
                    f"{cause}, but axis {mesh.names[axis]} of {mesh} cannot use peer memory, "
                    f"because {refusal.value}. Unset it to fall back on NCCL."
                )


def _outcomes(
    mesh: Mesh, device: torch.device, wanted: bool | None
) -> Iterator[tuple[int, Refusal | None]]:
    axes = [axis for axis, ranks in enumerate(mesh.shape) if ranks > 1]
    if _mode(wanted) == "1":  # whatever goes wrong later is an error
        yield from ((a, Refusal.TOO_LARGE if mesh.shape[a] > MAX_MEMBERS else None) for a in axes)
    elif _is_tried(device, wanted):
        decisions = _decisions.get(Communicator.instance(), {})
        untested: _Decision = dict.fromkeys(axes, Refusal.UNTESTED)
        yield from decisions.get((mesh, backend_for(device), setting()), untested).items()
    elif device.type == "cuda" and Communicator.instance().transport.job.store is not None:
        refusal = Refusal.TURNED_OFF if _mode() == "0" else Refusal.NO_NVLINK
        yield from ((axis, refusal) for axis in axes)


def _is_tried(device: torch.device, wanted: bool | None) -> bool:
    if (mode := _mode(wanted)) != "auto":
        return mode == "1"
    return device.type == "cuda" and Communicator.instance().transport.job.has_nvlink


def _decide(
    communicator: Communicator, mesh: Mesh, device: torch.device, wanted: bool | None
) -> _Decision:
    axes = [axis for axis, ranks in enumerate(mesh.shape) if ranks > 1]
    if not axes:
        return {}
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise CommunicatorError(
            f"The first call on {mesh} sets up peer memory, which waits for the GPU and cannot be "
            "captured in a CUDA graph. Make the call once before capturing it."
        )
    communicator.check_ranks(mesh.sorted_ranks)
    call = [
        ("the call", f"the first on {mesh}, which sets up peer memory"),
        ("settings", setting(wanted)),
    ]
    communicator.transport.check_desync(mesh.sorted_ranks, Fingerprint.of(call), is_new=True)
    groups = communicator.groups([mesh.group_ranks(communicator.rank(), a) for a in axes], device)
    try:
        refusals = [
            _open(communicator, mesh, a, group, device, needs_nvlink=_mode(wanted) != "1")
            for a, group in zip(axes, groups)
        ]
    except BaseException as error:
        for group in groups:
            group.abandon(error, ())
        raise
    # One refusal holds for all groups along its axis, since replicas must run the same kernels.
    codes = torch.tensor([*map(_OUTCOMES.index, refusals)], device=device)
    for group in groups:
        group.all_reduce(codes, "max", "agreeing on peer memory").wait()
    return {axis: _OUTCOMES[code] for axis, code in zip(axes, codes.tolist())}


def _open(
    communicator: Communicator,
    mesh: Mesh,
    axis: int,
    group: Group,
    device: torch.device,
    *,
    needs_nvlink: bool,
) -> Refusal | None:
    """Gives the group a tested arena of the right size, or tells all its members why not."""
    if mesh.shape[axis] > MAX_MEMBERS:
        return Refusal.TOO_LARGE
    if group.arena:
        if group.arena.half_bytes != _half_bytes():
            raise CommunicatorError("DISTFUSE_PEER_MB cannot change once peer memory is in use.")
        return None
    transport = communicator.transport
    opened = transport.open_arena(group, device, _half_bytes(), needs_nvlink=needs_nvlink)
    if not isinstance(opened, Arena):
        return opened
    group.arena = opened
    try:
        passes = not opened.needs_test or passes_self_test(mesh, axis, group, device)
    except BaseException:
        group.arena = None  # or the next call would take it for a tested one
        opened.abort()
        raise
    if passes:
        return None
    group.arena = None
    opened.close()
    if not group.position and needs_nvlink:
        ranks = name_ranks(group.group_ranks)
        warnings.warn(f"distfuse uses NCCL: {ranks} failed peer memory's self-test.", stacklevel=1)
    return Refusal.FAILED_TEST


def _mode(wanted: bool | None = None) -> str:
    mode = mode_from("DISTFUSE_PEER", "0", "1")
    return mode if wanted is None or mode == "0" else str(int(wanted))


def _half_bytes() -> int:
    text = os.environ.get("DISTFUSE_PEER_MB") or str(_ARENA_MB)
    if not (text.isascii() and text.isdecimal() and 1 <= int(text) <= _MAX_ARENA_MB):
        raise DistfuseError(
            f"DISTFUSE_PEER_MB is {text!r}. Set it to a whole number from 1 to {_MAX_ARENA_MB}."
        )
    return int(text) << 19
