"""Records what is done to meta tensors under `torch.device("meta")`, and changes none of it.

A model is built before `parallelize` hears of it, so `import distfuse` calls `install`. PyTorch
runs each function under a device context through a mode, and for the meta device that mode becomes
a `_Recorder`. Other devices' contexts, and code outside any, are untouched.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from distfuse import _torch
from distfuse._torch import DeviceContext, pytree
from distfuse.pytorch.parallel.meta.history import CLOCK, Call, Notes, View, is_known, name_of

# By the method that is running: the initialiser that it stands for. A `transformers` model calls
# `_init_weights` from `init_weights`, but not on the meta device.
_INITIALISERS = {
    **{name: name for name in ("reset_parameters", "_reset_parameters", "_init_weights")},
    "init_weights": "_init_weights",
}
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_IS_META = vars(torch.Tensor.__base__)["is_meta"].__get__
_THREAD = threading.local()


def install() -> None:
    initialise = DeviceContext.__init__

    def initialise_and_record(self: Any, device: Any) -> None:
        initialise(self, device)
        if self.device.type == "meta" and type(self) is DeviceContext:
            self.__class__ = _Recorder
            vars(self).update(modules=weakref.WeakValueDictionary())

    DeviceContext.__init__ = initialise_and_record  # type: ignore[method-assign]


class _Recorder(DeviceContext):
    modules: weakref.WeakValueDictionary[int, nn.Module]  # those built in this context, by id

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        run: Any = super().__torch_function__
        if torch.compiler.is_compiling() or getattr(_THREAD, "is_recording", False):
            return run(function, types, args, kwargs)
        _THREAD.is_recording = True  # An outer context sees the call too.
        try:
            return self._record(run, function, types, args, kwargs or {})
        finally:
            _THREAD.is_recording = False

    def _record(self, run: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        initialisers, skipping = self._callers()
        recorded = function, args, dict(kwargs)
        if function is Tensor.__deepcopy__:
            recorded = Tensor.clone, args[:1], {}
        elif skipping and function == _IS_META:
            recorded = skipping
        tensors = [x for x in pytree.tree_leaves(recorded[1:]) if isinstance(x, Tensor)]
        operands = {id(x): (x, View.of(x), _torch.version_of(x)) for x in tensors if _is_meta(x)}
        result = run(function, types, args, kwargs)
        written = [x for x, _, version in operands.values() if _torch.version_of(x) != version]
        if recorded is skipping:
            written = [x for x in args if _is_meta(x)]
        results = tuple(
            View.of(x, is_new=True) if _is_meta(x) and not is_known(x) else None
            for x in pytree.tree_leaves(result)
        )
        changed = [view.history for view in (*results, *map(View.of, written)) if view]
        if changed and name_of(function) not in _EMPTY:

            def kept(x: Tensor) -> View | Tensor:
                if id(x) in operands:
                    return operands[id(x)][1]
                return x.detach().clone() if _is_ordinary(x) else x

            args, kwargs = pytree.tree_map_only(Tensor, kept, recorded[1:])
            dtype = torch.get_default_dtype()
            call = Call(recorded[0], args, kwargs, results, dtype, bool(initialisers))
            for history in changed:
                history.calls.append(call)
                history.is_complete &= all(id(x) in operands or not x.is_meta for x in tensors)
        for x in written:
            history = View.of(x).history
            history.version = max(history.version, _torch.version_of(x))
        for notes, name in initialisers:
            if written:
                notes.finished.add(name)
            elif name not in notes.finished:
                notes.skipped.setdefault(name, []).append(next(CLOCK))
        return result

    def _callers(self) -> tuple[list[tuple[Notes, str]], Any]:
        """Returns the running initialisers, and the innermost running call in `torch.nn.init`.

        Some of the latter, such as `trunc_normal_`, only ask `is_meta` and return.
        """
        initialisers, skipping = [], None
        for frame in _frames():
            code = frame.f_code
            names = code.co_varnames[: code.co_argcount]
            if frame.f_globals is vars(nn.init) and code.co_name in frame.f_globals:
                arguments = {name: frame.f_locals[name] for name in names}
                skipping = skipping or (frame.f_globals[code.co_name], (), arguments)
            elif names and (code.co_name == "__init__" or code.co_name in _INITIALISERS):
                if not isinstance(module := frame.f_locals.get(names[0]), nn.Module):
                    continue
                self.modules[id(module)] = module
                if name := _INITIALISERS.get(code.co_name):
                    initialisers.append((Notes.kept_on(module), name))
        return initialisers, skipping

    def __del__(self) -> None:
        """Notes the modules' tensors when the context ends, which calls no other method."""
        seen: set[nn.Module] = set()
        for root in [*self.modules.values()]:
            if "training" in vars(root):  # Otherwise `Module.__init__` never ran.
                for _, module in root.named_modules(seen):
                    _note_tensors(module)


def _note_tensors(module: nn.Module) -> None:
    for name, x in (_torch.parameter_table(module) | _torch.buffer_table(module)).items():
        if _is_meta(x) and is_known(x):
            Notes.kept_on(module).tensors[name] = View.of(x), _torch.version_of(x)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_meta(x: Any) -> bool:
    return _is_ordinary(x) and x.is_meta and not x.is_inference()


def _is_ordinary(x: Any) -> bool:
    """Returns whether `x` is a tensor that a storage and strides describe."""
    if type(x) not in (Tensor, nn.Parameter) or _torch.is_functorch_wrapper(x):
        return False
    return x.layout is torch.strided and not x.is_nested
