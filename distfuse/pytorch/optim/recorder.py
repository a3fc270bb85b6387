"""Records pointwise foreach calls instead of running them, until something else needs a result.

All elements of a call's lists get the same arithmetic, so the calls on lists of like tensors make
one short program, however long the lists are. For SGD with momentum it is:

    0: tensor (the buffers)    3: tensor (the gradients)    6: number
    1: number                  4: add(2, 3)                 7: add(5, 4, 6)
    2: mul(0, 1)               5: tensor (the parameters)   and 4 is written to 0, and 7 to 5

A call that makes new tensors returns `_Pending` ones, which get memory only if they are still
referred to when the program runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.lower.aten.foreach import FORMULAS
from distfuse.pytorch.optim.kernels import NUMBER, NUMBERS, TENSORS, Layout, Program

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = (Tensor, nn.Parameter)
_QUERIES = {getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cpu")}
# Each function's formula, and whether it writes to its first list.
_RECORDED = {
    function: (name, in_place)
    for name in FORMULAS
    for in_place in (False, True)
    if (function := _torch.foreach_function(name, in_place=in_place))
}

Run = Callable[[Program, Sequence[Any], Sequence[Layout]], list[list[Tensor]]]


class _Pending(Tensor):
    """Stands for a result that is not computed yet, and for its `value` once it is."""

    value: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.value, (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass
class _List:
    """A list of tensors that a program has met."""

    layouts: list[Layout]
    specs: list[Any]  # DTensor's, or None for a plain tensor
    latest: int  # the line that has its current values
    line: int | None = None  # the line that reads it from memory, unless it is pending
    pending: Sequence[weakref.ref[_Pending]] = ()


class _Batch:
    """The program for lists of one set of layouts."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts
        self.lines: list[tuple[Any, ...]] = []
        self.arguments: list[Any] = []  # one for each line that reads something
        self.lists: list[_List] = []

    def add(self, *line: Any) -> int:
        self.lines.append(line)
        return len(self.lines) - 1

    def read(self, kind: str, argument: Any) -> int:
        self.arguments.append(argument)
        return self.add(kind)

    def finish(self, run: Run) -> None:
        writes = [(x.line, x.latest) for x in self.lists if x.line not in (None, x.latest)]
        kept = [x for x in self.lists if any(ref() is not None for ref in x.pending)]
        program = Program(tuple(self.lines), tuple(writes), tuple(x.latest for x in kept))
        for x, results in zip(kept, run(program, self.arguments, self.layouts), strict=True):
            for ref, spec, result in zip(x.pending, x.specs, results, strict=True):
                if (pending := ref()) is not None:
                    pending.value = _torch.new_dtensor(result, spec) if spec else result


class Recorder(TorchFunctionMode):
    """Whoever enters it must call `flush` afterwards."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._batches: list[_Batch] = []
        self._lists: dict[Hashable, tuple[_Batch, _List]] = {}  # by their tensors' ids
        self._touched: set[int] = set()
        self._held: list[Sequence[Tensor]] = []  # so that no other tensor gets one of their ids

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RECORDED and not torch.is_grad_enabled():
            result = self._record(*_RECORDED[func], [*args, *kwargs.values()])
            if result is not NotImplemented:
                return result
        if not (func in _QUERIES and type(args[0]) is not _Pending):
            self.before(func, (*args, *kwargs.values()))
        return func(*args, **kwargs)

    def before(self, func: Any, arguments: Sequence[Any]) -> None:
        """Sees each call that is not recorded, and may read a tensor."""
        if self._batches and not all(map(self._is_unrelated, arguments)):
            self.flush()

    def flush(self) -> None:
        batches, self._batches, self._lists, self._touched = self._batches, [], {}, set()
        for batch in batches:
            batch.finish(self._run)
        self._held.clear()

    def _is_unrelated(self, x: Any) -> bool:
        """Only step counts and the like are. A larger tensor could be a view of a recorded one."""
        if isinstance(x, list | tuple):
            return all(map(self._is_unrelated, x))
        if isinstance(x, Tensor):
            return type(x) is Tensor and not x.ndim and id(x) not in self._touched
        return True

    def _record(self, name: str, in_place: bool, operands: list[Any]) -> Any:
        if not _is_tensor_list(first := operands[0]):
            return NotImplemented
        operands = [_per_element(x, len(first)) for x in operands]
        keys = [tuple(map(id, x)) if _is_tensor_list(x) else None for x in operands]
        known = [self._lookup(x, key) for x, key in zip(operands, keys)]
        new = {key: x for x, key, met in zip(operands, keys, known) if key and not met}
        if not all(map(self._touched.isdisjoint, new)):
            self.flush()
            return self._record(name, in_place, operands)
        ids = [k for key in dict.fromkeys(filter(None, keys)) for k in key]
        written = set(keys[0] or ()) if in_place else set()
        if sum(k in written for k in ids) > len(written):
            return NotImplemented  # A tensor that is written to comes twice.

        tensors = {key: [*map(_computed, x)] for key, x in new.items()}
        layouts = {key: [*map(layout_of, x)] for key, x in tensors.items()}
        layouts |= {key: met[1].layouts for key, met in zip(keys, known) if key and met}
        own = layouts[keys[0] or ()]
        if not _are_fusible(own, [*layouts.values()], [x for x, k in zip(operands, keys) if not k]):
            return NotImplemented
        batch = next((x for x in self._batches if x.layouts == own), None) or _Batch(own)
        if any(met and met[0] is not batch for met in known):
            return NotImplemented
        self._batches += [batch] * (batch not in self._batches)
        for key, xs in tensors.items():
            specs = [_torch.dtensor_spec(x) if type(x) is DTensor else None for x in xs]
            shards = [_torch.local_tensor(x) if spec else x for x, spec in zip(xs, specs)]
            line = batch.read(TENSORS, shards)
            self._note(key, batch, _List(layouts[key], specs, line, line))
            self._held.append(new[key])
        lines = [
            self._lists[key][1].latest if key else _read_numbers(batch, x)
            for x, key in zip(operands, keys)
        ]
        result, target = batch.add(name, *lines), self._lists[keys[0]][1]
        if in_place:
            target.latest = result
            return first
        template = torch.empty(0, device="meta")
        made = tuple(template.as_subclass(_Pending) for _ in first)
        pending = _List(own, target.specs, result, pending=[*map(weakref.ref, made)])
        self._note(tuple(map(id, made)), batch, pending)
        return made

    def _lookup(self, xs: Any, key: Hashable) -> tuple[_Batch, _List] | None:
        """New tensors may have got the ids of pending ones that have died."""
        met = self._lists.get(key)
        return met if met and all(ref() is x for ref, x in zip(met[1].pending, xs)) else None

    def _note(self, key: tuple[int, ...], batch: _Batch, met: _List) -> None:
        self._lists[key] = batch, met
        batch.lists.append(met)
        self._touched.update(() if met.pending else key)


def _is_tensor_list(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Tensor)


def _per_element(x: Any, count: int) -> Any:
    if type(x) not in PLAIN or x.ndim:
        return x
    return x.item() if x.is_cpu else [x] * count


def _computed(x: Tensor) -> Tensor:
    """A pending tensor stays one if it has no value yet, and then has no layout either."""
    return vars(x).get("value", x) if type(x) is _Pending else x


def layout_of(x: Any) -> Any:
    """Returns None for a tensor that our kernels cannot take."""
    if type(x) is DTensor:
        spec, local = _torch.dtensor_spec(x), layout_of(_torch.local_tensor(x))
        if not local or any(p.is_partial() for p in spec.placements):
            return None
        return Layout((local.kind, spec.mesh, spec.placements), spec.shape, local.device)
    if type(x) in PLAIN and x.layout is torch.strided and (dtype := x.dtype) in _DTYPES:
        return Layout((dtype, device := x.device), x.shape, device)
    return None


def _are_fusible(
    own: list[Layout], layouts: Sequence[list[Layout]], numbers: Sequence[Any]
) -> bool:
    """Each tensor must be laid out like the first list's, or be a plain scalar on its device.

    Lists of nothing but scalars are step counts, which the optimiser reads at once.
    """
    if any(len(xs) != len(own) or None in xs for xs in layouts) or not any(x.shape for x in own):
        return False
    lists = [x if isinstance(x, list | tuple) else [x] * len(own) for x in numbers]
    return (
        all(device.type in ("cpu", "cuda") for device in {x.device for x in own})
        and all(len(xs) == len(own) and {*map(type, xs)} <= {int, float} for xs in lists)
        and all(
            x == y or (not x.shape and x.kind[1:] == (y.device,))
            for xs in layouts
            if xs != own
            for x, y in zip(xs, own)
        )
    )


def _read_numbers(batch: _Batch, x: Any) -> int:
    if isinstance(x, list | tuple):
        return batch.read(NUMBERS, [*map(float, x)])
    return batch.read(NUMBER, float(x))
