"""`parallelize`: an unmodified module, run on a mesh."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from distfuse.ir.errors import DistfuseError, ShardingError
from distfuse.ir.placement import Sharding
from distfuse.pytorch import parameters, patterns, trees
from distfuse.pytorch.capture import Annotations, Capture
from distfuse.pytorch.differentiable import Arguments, Recent
from distfuse.pytorch.gradients import GradientSums
from distfuse.pytorch.lazy import Ungathered
from distfuse.runtime.communicator import Communicator
from distfuse.runtime.device_mesh import DeviceMesh, own_coordinates


def convert(
    model: nn.Module,
    shardings: Mapping[str, Sharding],
    inputs: Mapping[str, Sharding],
    activations: Mapping[str, Sharding],
    fully_shard: str | None,
    reduce_dtype: torch.dtype | None,
) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, Parallelized):
        raise TypeError("parallelize takes an nn.Module that has not been parallelised yet.")
    if reduce_dtype is not None and not getattr(reduce_dtype, "is_floating_point", False):
        raise TypeError(
            f"parallelize: reduce_dtype is a floating-point type, not {reduce_dtype!r}."
        )
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    given = patterns.matched(shardings, names, "parameter")
    inputs = patterns.matched(inputs, _argument_names(model, inputs), "argument of forward")
    modules = [name for name, _ in model.named_modules()]
    activations = _outermost(patterns.matched(activations, modules, "submodule"))
    mesh = _one_mesh([*given.values(), *inputs.values(), *activations.values()], fully_shard)

    in_use = resting = parameters.shardings_in_use(model, given, mesh)
    if fully_shard:
        resting = {
            name: parameters.at_rest(x.shape, in_use[name], fully_shard)
            for name, x in model.named_parameters()
        }
    parameters.shard(model, resting, mesh)
    gathered = {name: s for name, s in in_use.items() if s != resting[name]}
    sums = GradientSums(len(in_use), reduce_dtype)
    vars(model)["_distfuse"] = _State(Annotations(gathered, inputs, activations), sums)
    model.__class__ = _parallelized(type(model))  # type: ignore[arg-type]


class _State:
    def __init__(self, annotations: Annotations, sums: GradientSums) -> None:
        self.annotations, self.sums = annotations, sums
        self.captures = Recent[Capture]()
        self.latest: Capture | None = None

    def __deepcopy__(self, memo: Any) -> _State:
        return _State(self.annotations, GradientSums(self.sums.count, self.sums.dtype))


class Parallelized(nn.Module):
    """What a model gains. It stays an instance of its own class."""

    _distfuse: _State

    def explain(self) -> str:
        """The plan of the latest call, and of its backward pass once that has run."""
        if self._distfuse.latest is None:
            raise DistfuseError("explain: call the model first, since a plan depends on shapes.")
        return self._distfuse.latest.explain()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Ranks keep their gradients apart. The next backward pass outside it sums them all."""
        sums = self._distfuse.sums
        before, sums.deferred = sums.deferred, True
        try:
            yield
        finally:
            sums.deferred = before


@functools.cache
def _parallelized(original: Any) -> Any:
    """It keeps the name, which `transformers` reads and saves."""

    @functools.wraps(original.forward)
    def forward(self: Parallelized, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, original.forward.__get__(self), args, kwargs)

    members = {
        "forward": forward,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
    }
    return type(original.__name__, (Parallelized, original), members)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(model: Parallelized, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state, held = model._distfuse, dict([*model.named_parameters(), *model.named_buffers()])
    call, tensors = trees.taken_apart((args, kwargs))
    given = [*held.values(), *(x.held if isinstance(x, Ungathered) else x for x in tensors)]
    arguments = Arguments(given, Communicator.instance().device)
    form = arguments.form
    state.latest = state.captures.get(
        (call, form, _modes(model)),
        lambda: Capture(model, forward, state.annotations, [*held], call, form, state.sums),
    )
    return state.latest(arguments, [*args, *kwargs.values()])


def _modes(model: nn.Module) -> Hashable:
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *casts, *(module.training for module in model.modules())


def _argument_names(model: nn.Module, wanted: Mapping[str, Sharding]) -> list[str]:
    """A `forward` that names none of its arguments may take any."""
    declared = inspect.signature(model.forward).parameters.values()
    return [p.name for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)] or [
        *wanted
    ]


def _outermost(matches: dict[str, Sharding]) -> dict[str, Sharding]:
    """`layers.*` means each layer, and not also all that is in one."""
    return {
        name: sharding
        for name, sharding in matches.items()
        if not any(name.startswith(f"{other}.") and matches[other] is sharding for other in matches)
    }


def _one_mesh(shardings: list[Sharding], fully_shard: str | None) -> DeviceMesh:
    meshes = dict.fromkeys(sharding.mesh for sharding in shardings)
    if len(meshes) != 1:
        named = " and ".join(map(str, meshes)) or "none"
        raise ShardingError(
            f"parallelize needs shardings that name one mesh, but they name {named}."
        )
    (mesh,) = meshes
    assert isinstance(mesh, DeviceMesh)
    own_coordinates(mesh)
    mesh.sharding(fully_shard)  # which checks the name
    return mesh
