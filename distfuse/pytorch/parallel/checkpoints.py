"""Makes a `checkpoint` that is outside any graph save the same shards in both passes.

PyTorch pairs the saved tensors of a forward pass and of its recomputation by their order. But what
a graph saves depends on which of its sizes are symbolic. So the recomputation must run the forward
pass's graphs, or others with the same symbols if their guards have come to fail.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from distfuse import _dynamo
from distfuse.pytorch.stand_ins.call import ModelCall, current

_SIZES = ContextVar[Mapping[Any, Any]]("sizes")


def recomputed_in_its_call(function: Callable[..., Any]) -> Callable[..., Any]:
    if (call := current()) is None:
        return function
    # A pipeline's checkpoints are inside its graph, and only their own stage's ranks come here.
    # Those ranks would from now on choose other captures than the rest.
    if not call.compile:
        _dynamo.prefer_oldest_captures()  # or a more general one could serve the recomputation
    first = len(call.served)

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with call.model.resuming(call):
            if (resumed := current()) and resumed is not call:
                resumed.served, resumed.repeated = [], call.served[first:]
            return function(*args, **kwargs)

    return recompute


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Encloses one capture. In a recomputation, it gets the symbols of the graph that is due."""
    noted: dict[Any, Any] = {}
    token = _SIZES.set(noted)
    try:
        with _dynamo.noting_dynamic_sizes(noted, _due(current())):
            yield
    finally:
        _SIZES.reset(token)


def guard_symbols(call: ModelCall) -> Mapping[Any, Any]:
    """Keeps the present capture out of recomputations that need other symbols, and returns its own.

    Each run of its graph must add them to the call's `served`.
    """
    sizes, made_for = _SIZES.get({}), _due(call)

    def holds() -> bool:
        due = _due(current())
        return not due or due is sizes or due is made_for or _dynamo.have_same_symbols(due, sizes)

    if call.has_breaks:
        _dynamo.guard_capture(holds, "a recomputation has the symbols of its forward pass")
    return sizes


def _due(call: ModelCall | None) -> Mapping[Any, Any]:
    """In a recomputation, returns the sizes of the forward pass's graph that comes next."""
    if call and len(call.served) < len(call.repeated):
        return call.repeated[len(call.served)]
    return {}
