"""Gives values to a model's meta tensors, or raises an error that names those it cannot.

parameters.py calls this while it shards a model. There are two passes:

1. What `__init__` did is replayed in order. An initialiser that was called but skipped the meta
   device, as a `transformers` model's does, runs at its place in that order.
2. The modules' initialisers run for what is still unset. One that `__init__` never called also
   runs for the tensors that only other initialisers have written.

An initialiser gets whole copies of just the tensors that it writes, and meta tensors for the rest.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distfuse import _torch
from distfuse._torch import TorchDispatchMode
from distfuse.ir.errors import DefinitionError
from distfuse.pytorch.fx.writes import written_by
from distfuse.pytorch.parallel.meta.history import Call, History, Notes, View, ancestry
from distfuse.pytorch.parallel.meta.replay import Replay, blank, is_unset
from distfuse.pytorch.parallel.parameter_shards import ParameterShards
from distfuse.pytorch.parallel.replicas.broadcast import full_tensor

_NOT_RECORDED = (
    "distfuse sees what is done to a meta model only under `with torch.device('meta')`. Build and "
    "initialise the model there, after importing distfuse, or initialise it after parallelize."
)


def initialise(model: nn.Module, shards: ParameterShards) -> None:
    initialisers = [*_initialisers(model, None, shards)]
    views = _recorded_views(model, shards)
    unrecorded = [x for x in shards.pending() if x not in views]
    _check_unrecorded(model, unrecorded, initialisers, shards)
    unset = {*unrecorded, *_replay(views, initialisers, shards)}
    replaceable = unset | {x for x, view in views.items() if not _is_customised(view)}
    touched = set[Tensor]()
    for initialiser in initialisers:
        if written := initialiser.targets(replaceable if initialiser.was_never_called() else unset):
            touched.update(initialiser.writes)
            for x, whole in initialiser.run({x: _whole(x, shards) for x in written}).items():
                shards.keep(x, whole)
    unset -= {x for x in touched if x.dtype is torch.bool}  # Bool has no spare sentinel.
    names = [name for x, name in shards.names.items() if x in unset and is_unset(_whole(x, shards))]
    if names := [*names, *_meta_attributes(model)]:
        raise DefinitionError(
            f"parallelize: {', '.join(names)} are on the meta device, and neither __init__ nor a "
            "reset_parameters() gives all their values as those of a parameter or a buffer. Add "
            "that method to their modules, or create them on a real device."
        )


@dataclass(eq=False)
class _Initialiser:
    """A method of `owner`, by its `name`, that initialises `module`."""

    owner: nn.Module
    name: str
    module: nn.Module
    shards: ParameterShards

    def was_never_called(self) -> bool:
        notes = Notes.of(self.owner)
        return self.name not in notes.finished and self.name not in notes.skipped

    def times_skipped(self) -> list[int]:
        notes = Notes.of(self.owner)
        return [] if self.name in notes.finished else notes.skipped.get(self.name, [])

    def own(self) -> set[Tensor]:
        return {*self.module.parameters(recurse=False), *self.module.buffers(recurse=False)}

    def targets(self, wanted: Collection[Tensor]) -> list[Tensor]:
        """Returns the wanted tensors that it may write: its module's, and some children's."""
        own = self.own()
        return [x for x in self._held() if x in wanted and (x in own or x in self.writes)]

    @functools.cached_property
    def writes(self) -> dict[Tensor, int]:
        """What it writes in a run on the meta device, and by how much that raises each version."""
        before = self._on_meta()
        with _Writes() as writes:
            after = self._call(before)
        written = (x for x, y in before.items() if writes.reached(y) or after[x] is not y)
        return {x: _torch.version_of(before[x]) for x in written}

    def run(self, wholes: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        after = self._call(self._on_meta() | {x: _like(x, y) for x, y in wholes.items()})
        return {x: after[x].detach() for x in wholes}

    def _held(self) -> Iterator[Tensor]:
        return itertools.chain(self.module.parameters(), self.module.buffers())

    def _on_meta(self) -> dict[Tensor, Tensor]:
        return {x: _like(x, torch.empty_like(x, device="meta")) for x in self._held()}

    def _call(self, replacements: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        method = getattr(self.owner, self.name)
        self.shards.install(replacements)
        try:
            with torch.no_grad(), torch.device(self.shards.device):
                method(self.module) if self.name == "_init_weights" else method()
            return self.shards.installed()
        finally:
            self.shards.install({})


class _Writes(TorchDispatchMode):
    """Records the storages that are written to. A version would miss a write to `.data`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._storages.update(x.untyped_storage() for x in written_by(op, args, kwargs or {}))
        return op(*args, **kwargs or {})

    def reached(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._storages


def _initialisers(
    module: nn.Module, owner: nn.Module | None, shards: ParameterShards
) -> Iterator[_Initialiser]:
    """Yields the initialisers, children's first. `owner` is the nearest with `_init_weights`."""
    owner = module if hasattr(module, "_init_weights") else owner
    for child in module.children():
        yield from _initialisers(child, owner, shards)
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(getattr(module, name, None)):
            yield _Initialiser(module, name, module, shards)
    if owner is not None:
        yield _Initialiser(owner, "_init_weights", module, shards)


def _recorded_views(model: nn.Module, shards: ParameterShards) -> dict[Tensor, View]:
    """Returns the recorded view behind each meta tensor whose whole history is known."""
    views, versions = {x: View.of(x) for x in shards.pending()}, Counter[Tensor]()
    for module in model.modules():
        notes = Notes.of(module)
        for name, x in (_torch.parameter_table(module) | _torch.buffer_table(module)).items():
            if x in views and name in notes.tensors:
                noted, version = notes.tensors[name]
                versions[x] = max(versions[x], version)
                is_copy = noted.shape == x.shape and (notes.is_copy or noted.dtype != x.dtype)
                if is_copy and not views[x].history.is_complete and not views[x].history.calls:
                    views[x] = noted
    if not all(history.is_complete for history in ancestry(views.values())):
        views = {x: y for x, y in views.items() if all(h.is_complete for h in ancestry([y]))}
    seen = {x: max(versions[x], View.of(x).history.version) for x in views}
    _refuse([x for x in views if _torch.version_of(x) > seen[x]], "were written to", shards)
    return views


def _check_unrecorded(
    model: nn.Module,
    tensors: Collection[Tensor],
    initialisers: list[_Initialiser],
    shards: ParameterShards,
) -> None:
    """Accepts a tensor without a history only if no more than initialisers can have written it."""
    if not tensors:
        return
    versions = Counter[Tensor]()
    for initialiser in initialisers:
        versions.update(initialiser.writes)
    doubtful = {x for x in tensors if _torch.version_of(x) > versions[x]}
    described = {x.module for x in initialisers if x.name == "_init_weights"}
    for module in model.modules():
        if module not in described and not type(module).__module__.startswith("torch.nn."):
            doubtful.update(module.parameters(), module.buffers())
    _refuse([x for x in tensors if x in doubtful], "may have been initialised", shards)


def _refuse(tensors: list[Tensor], happened: str, shards: ParameterShards) -> None:
    if tensors:
        names = ", ".join(shards.names[x] for x in tensors)
        raise DefinitionError(f"parallelize: {names} {happened} unseen. {_NOT_RECORDED}")


def _replay(
    views: Mapping[Tensor, View], initialisers: list[_Initialiser], shards: ParameterShards
) -> Iterator[Tensor]:
    """Keeps the shards of what `__init__` gave the tensors, and yields those it left unset."""
    calls = {call for history in ancestry(views.values()) for call in history.calls}
    events: list[tuple[int, Call | tuple[_Initialiser, dict[Tensor, View]]]]
    events = [*((call.time, call) for call in calls), *_skipped_runs(views, initialisers)]
    events.sort(key=lambda event: event[0])
    used = [
        x.histories() if isinstance(x, Call) else [view.history for view in x[1].values()]
        for _, x in events
    ]
    used += ([view.history] for view in views.values())
    uses, replay = Counter(itertools.chain(*used)), Replay(shards.mesh, shards.device)

    def release(histories: list[History]) -> None:
        uses.subtract(histories)
        for history in histories:
            if not uses[history]:
                replay.free(history)

    for (_, event), histories in zip(events, used):
        if isinstance(event, Call):
            replay.run(event)
        else:
            initialiser, targets = event
            replay.hold_only(histories)
            wholes = {x: replay.tensor(view) for x, view in targets.items()}
            for x, whole in initialiser.run(wholes).items():
                replay.tensor(targets[x]).copy_(whole)
        release(histories)
    initialised = {x for _, event in events if not isinstance(event, Call) for x in event[1]}
    for x, view in views.items():
        replay.hold_only([view.history])
        whole = shards.keep(x, replay.tensor(view).to(x.dtype))
        release([view.history])
        is_written = bool(view.history.calls) or x in initialised
        if not is_written if x.dtype is torch.bool else is_unset(whole):
            yield x


def _skipped_runs(
    views: Mapping[Tensor, View], initialisers: list[_Initialiser]
) -> Iterator[tuple[int, tuple[_Initialiser, dict[Tensor, View]]]]:
    """Yields the runs that eager would have made: a time, an initialiser and its tensors then."""
    first_owners: dict[tuple[str, View], nn.Module] = {}
    for initialiser in initialisers:
        times, module = initialiser.times_skipped(), initialiser.module
        runs = defaultdict[int, dict[Tensor, View]](dict)
        for x in initialiser.targets(views) if times else ():
            lineage = [*views[x].lineage()]
            time = next((t for t in times if t > lineage[-1].history.born), None)
            if time is None:
                continue
            view = next(view for view in lineage if view.history.born < time)
            # Weights are tied after they have been initialised, and keep the first one's values.
            is_own, key = x in initialiser.own(), (initialiser.name, view)
            if not is_own or first_owners.setdefault(key, module) is module:
                runs[time][x] = view
        yield from ((time, (initialiser, targets)) for time, targets in runs.items())


def _is_customised(view: View) -> bool:
    """Returns whether anything but an initialiser gave it values. A cast or a copy gives none."""
    *copies, original = view.lineage()
    calls = [*original.history.calls, *(call for x in copies for call in x.history.calls[1:])]
    return not all(call.is_in_initialiser for call in calls)


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _whole(tensor: Tensor, shards: ParameterShards) -> Tensor:
    if tensor in shards.by_tensor:
        return full_tensor(shards.by_tensor[tensor])
    return torch.full_like(tensor, blank(tensor.dtype), device=shards.device)


def _meta_attributes(model: nn.Module) -> Iterator[str]:
    """Yields the plain attributes that hold a meta tensor, which nothing would give values.

    Parameters do not count: an RNN keeps a second list of them, and renews that list itself.
    """
    tables = vars(nn.Module())
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in tables and _holds_meta_tensor(value, set()):
                yield f"{prefix}.{name}" if prefix else name


def _holds_meta_tensor(x: object, seen: set[int]) -> bool:
    if isinstance(x, (tuple, list, dict)) and id(x) not in seen:
        seen.add(id(x))
        return any(_holds_meta_tensor(y, seen) for y in (x.values() if isinstance(x, dict) else x))
    return isinstance(x, Tensor) and x.is_meta and not isinstance(x, nn.Parameter)
