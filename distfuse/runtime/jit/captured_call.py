"""One call of a host function as a CUDA graph, whose replays behave like ordinary calls.

A graph reads and writes fixed addresses, in a memory pool of its own. So around each replay:

- Weights, and inputs that the call writes to, are used in place. `cuda_graphs.py` checks them.
- Results are lent: the caller gets the graph's own buffers, and a later graph reads them where they
  are. `cuda_graphs.py` asks whether the caller has let go of them before it replays again.
  A replay also waits for the streams that the caller has named with `record_stream`.
- Other inputs are copied in. A few small results, such as a loss, are copied out, and so are all
  results but residuals if the caller is known to keep them.
- If a replay cannot be avoided while residuals are lent, it moves their contents aside and puts
  them back afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfuse import _torch
from distfuse.runtime.jit import gc_pause
from distfuse.runtime.tensor.distributed_tensor import local_of, with_local

Launch = Callable[[list[Any]], list[Any]]

_WAIT = "called a synchronizing CUDA operation"  # as PyTorch warns
_one_at_a_time = threading.RLock()  # Threads share the capturing streams, and PyTorch's settings.
_FEW, _SMALL_BYTES = 8, 1 << 22  # Copying so many results of that size takes a few microseconds.
_LARGE_BYTES = 1 << 24  # From here on, a copy of its own is quicker than a part in a foreach copy.


class _Buffer:
    """All of one storage of a graph's, as a vector."""

    def __init__(self, x: Tensor, owner: CapturedCall) -> None:
        self.storage, self.owner = x.untyped_storage(), weakref.ref(owner)
        self.flat = x.new_empty(0).set_(self.storage)
        self._idle: tuple[int, ...] = ()

    def _state(self) -> tuple[int, ...]:
        """A caller may hold a tensor on the storage or the storage itself, or have resized it."""
        storage = self.storage
        return _torch.storage_use_count(storage), sys.getrefcount(storage), storage.data_ptr()

    def start_lending(self) -> None:
        self._idle = self._state()
        _LENT[id(self.storage)] = self

    def is_held(self) -> bool:
        return self._state() != self._idle


_LENT = weakref.WeakValueDictionary[int, _Buffer]()  # of all graphs, by the ids of their storages


def _buffer_under(x: Tensor) -> _Buffer | None:
    buffer = _LENT.get(id(x.untyped_storage()))
    return buffer if buffer and buffer.owner() else None


def _note_reader(x: Tensor, stream: torch.Stream) -> None:
    if x.layout is torch.strided and (buffer := _buffer_under(x)) and (owner := buffer.owner()):
        owner.readers.append(stream)


class _View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in bytes, from its base

    @staticmethod
    def of(x: Tensor, base: Tensor) -> _View:
        offset = int(x.storage_offset() * x.itemsize - base.storage_offset() * base.itemsize)
        return _View(x.dtype, (*x.shape,), x.stride(), offset)

    def on(self, base: Tensor, *, is_shared: bool = False) -> Tensor:
        """Autograd must see a write to a tensor that `is_shared` as one to the others on `base`."""
        size = self.dtype.itemsize
        if base.dtype is self.dtype and not is_shared:
            return _torch.reinterpret_tensor(base, self.shape, self.strides, self.offset // size)  # type: ignore[no-any-return]
        start = (base.storage_offset() * base.itemsize + self.offset) // size
        if base.dtype is not self.dtype:
            base = base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage())
        return base.as_strided(self.shape, self.strides, start).detach()


class _Output(NamedTuple):
    base: _Buffer | int  # or the position of an input that is used in place
    view: _View
    is_shared: bool
    wrapper: Any  # its `DistributedTensor` without the data, if it is one


class Detours(NamedTuple):
    busy: list[_Buffer]  # its own residuals, which still wait for their backward pass
    moved: list[tuple[int, int, _Buffer, _View]]  # the inputs that are not where it reads them


class CapturedCall:
    """`in_place` says of each such input whether the call writes to it.

    `saved` says of each output whether it is a residual. Unless it `lends_results`, the others are
    copied out. Making one runs nothing.
    """

    def __init__(
        self,
        launch: Launch,
        values: Sequence[Any],
        in_place: Mapping[int, bool],
        saved: Sequence[bool],
        device: torch.device,
        *,
        lends_results: bool,
    ) -> None:
        self._written = [k for k, is_written in in_place.items() if is_written]
        self.readers: list[torch.Stream] = []  # that may still use what it has lent
        self._staged: dict[int, Tensor] = {}
        self._lent_inputs: list[tuple[int, int, _Buffer, _View]] = []  # with their addresses
        with torch.inference_mode(False), torch.no_grad():
            given = [x if k in in_place else self._input(k, x) for k, x in enumerate(values)]
            self._replay, outputs = capture(launch, given, device)
            self._note_outputs(outputs, {k: given[k] for k in in_place}, saved, lends_results)
        self._sources = {buffer.owner for _, _, buffer, _ in self._lent_inputs}
        given.clear()
        outputs.clear()
        for buffer in (*self._residuals, *self._results):
            buffer.start_lending()

    def _input(self, k: int, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if buffer := _buffer_under(x):
            self._lent_inputs.append((k, x.data_ptr(), buffer, _View.of(x, buffer.flat)))
            return x
        staged = x.new_empty_strided(x.shape, x.stride())
        self._staged[k] = _unexpanded(staged)
        return staged

    def _note_outputs(
        self,
        outputs: Sequence[Any],
        in_place: Mapping[int, Tensor],
        saved: Sequence[bool],
        lends_results: bool,
    ) -> None:
        inputs = {id(x.untyped_storage()): k for k, x in in_place.items()}
        tensors = [*map(local_of, outputs)]
        keys = [id(x.untyped_storage()) for x in tensors]
        made = {key: x for key, x in zip(keys, tensors) if key not in inputs}
        buffers = {key: _LENT.get(key) or _Buffer(x, self) for key, x in made.items()}
        shown = {key for key, is_saved in zip(keys, saved) if not is_saved or key in _LENT}
        small = {key for key, x in buffers.items() if key in shown and x.flat.nbytes < _SMALL_BYTES}
        others = filter(_LENT.__contains__, buffers)  # Another thread may be adding to it.
        copied = {*others, *(small if len(small) <= _FEW else ())} if lends_results else shown
        self._copied = [x for key, x in buffers.items() if key in copied]
        self._results = [x for key, x in buffers.items() if key in shown and key not in copied]
        self._residuals = [x for key, x in buffers.items() if key not in shown]
        self._outputs, counts = [], Counter([*keys, *inputs])
        for key, x, output in zip(keys, tensors, outputs):
            base = buffers[key].flat if key in buffers else in_place[inputs[key]]
            is_shared = counts[key] > 1 and (key in shown or key in inputs)
            place = buffers.get(key) or inputs[key], _View.of(x, base), is_shared
            self._outputs.append(_Output(*place, with_local(output, None)))

    def has_held_results(self) -> bool:
        """Whether the caller still holds a result that was lent. If so, it must not be replayed."""
        return any(map(_Buffer.is_held, self._results))

    def is_stale(self) -> bool:
        """Whether a graph whose buffers it reads is gone."""
        return any(source() is None for source in self._sources)

    def detours(self, values: Sequence[Any]) -> Detours:
        """Returns the buffers whose contents a replay for these values has to move aside."""
        busy = [x for x in self._residuals if x.is_held()]
        return Detours(busy, [x for x in self._lent_inputs if values[x[0]].data_ptr() != x[1]])

    def copies_lent_inputs(self, values: Sequence[Any]) -> bool:
        """Whether it would copy in what a new capture could read in place."""
        return any(_buffer_under(values[k]) for k in self._staged)

    @torch.no_grad()
    def replay(self, values: list[Any], detours: Detours) -> list[Any]:
        busy, moved = detours
        if self.readers or moved:
            self._wait_for_readers(detours)
        borrowed = [x.flat for x in {*busy, *(buffer for _, _, buffer, _ in moved)}]
        kept = _clones(borrowed)
        targets = self._staged | {k: _unexpanded(view.on(x.flat)) for k, _, x, view in moved}
        _copy((target, _unexpanded(values[k])) for k, target in targets.items())
        self._replay()
        leaving = [*self._copied, *busy]
        copies = dict(zip(leaving, _clones([x.flat for x in leaving])))
        _copy(zip(borrowed, kept))
        if self._written:  # as the host function does
            torch.autograd.graph.increment_version([values[k] for k in self._written])
        outputs = []
        for base, view, is_shared, wrapper in self._outputs:
            tensor = values[base] if isinstance(base, int) else copies.get(base, base.flat)
            outputs.append(with_local(wrapper, view.on(tensor, is_shared=is_shared)))
        values.clear()
        return outputs

    def _wait_for_readers(self, detours: Detours) -> None:
        lenders = {self, *(buffer.owner() for _, _, buffer, _ in detours.moved)}
        for stream in {stream for x in lenders if x for stream in x.readers}:
            torch.accelerator.current_stream(stream.device).wait_stream(stream)
        # A residual that is still held may be given more work on those streams.
        self.readers = [*{*self.readers}] if detours.busy else []


def _unexpanded(x: Tensor) -> Tensor:
    """PyTorch refuses to copy to an axis with stride 0."""
    if 0 not in (strides := x.stride()):
        return x
    return x.as_strided([n if step else min(n, 1) for n, step in zip(x.shape, strides)], strides)


def _clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    if len(tensors) <= 2:
        return [*map(Tensor.clone, tensors)]
    clones = [*map(torch.empty_like, tensors)]
    _copy(zip(clones, tensors))
    return clones


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each second tensor to the first, in about one launch for each dtype."""
    by_dtype = defaultdict(list)
    for target, source in pairs:
        if target.nbytes < _LARGE_BYTES:
            by_dtype[target.dtype].append((target, source))
        else:
            target.copy_(source)
    for group in by_dtype.values():
        if len(group) > 2:
            _torch.foreach_copy_(*zip(*group))
        else:
            for target, source in group:
                target.copy_(source)


def capture(
    launch: Launch, inputs: Sequence[Any], device: torch.device
) -> tuple[Callable[[], None], list[Any]]:
    """Returns the function that replays the call, and the tensors that will hold its results."""
    # Collecting another graph would invalidate the capture. PyTorch warns of an empty one.
    with _one_at_a_time, gc_pause.paused(), warnings.catch_warnings(action="ignore"):
        _torch.watch_record_stream(_note_reader)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # The pool needs new memory, and a capture may free none.
        with torch.cuda.stream(_capturing_stream(torch.cuda.current_stream(device))):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = launch([*inputs])
            finally:
                graph.capture_end()
    return graph.replay, outputs


@contextlib.contextmanager
def noting_waits(waits: list[str], device: torch.device) -> Iterator[None]:
    """Notes each wait of this thread for the GPU.

    One would invalidate a capture, which leaves PyTorch's generator broken. PyTorch could refuse
    waits during the capture, but only for all threads, such as one that loads the next batch.
    """
    if device.type != "cuda":
        yield
        return
    with _one_at_a_time, warnings.catch_warnings():
        thread, mode = threading.get_ident(), torch.cuda.get_sync_debug_mode()
        show = warnings.showwarning

        def note(message: Any, *place: Any) -> None:
            if not str(message).startswith(_WAIT):
                show(message, *place)
            elif threading.get_ident() == thread:
                waits.append(str(message))

        warnings.showwarning = note  # type: ignore[assignment]
        warnings.filterwarnings("always", _WAIT)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@functools.cache
def _capturing_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS has a workspace for each stream, so graphs that may run at once need two streams."""
    return torch.cuda.Stream(replaying.device)
