"""`Tensor`, `Scalar` and `Vector`: the symbolic values that a definition's calls return.

A handle holds no data. It names the result of one record, and the recorder turns it back into that
`Ref` when it is passed to a later call. Python operators on a handle record the matching op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Complex
from typing import Any, Protocol

from distfuse.frontend.trace.records import RecordResult


class HandleOwner(Protocol):
    """What the layers below `FusionDefinition` need of it: a way to record one more call."""

    def _record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


class Handle:
    __slots__ = ("_fd", "_ref", "_size")

    def __init__(self, fd: HandleOwner, result: RecordResult) -> None:
        self._fd = fd
        self._ref, self._size = result

    @property
    def index(self) -> int:
        return self._ref.index

    def _get_fusion_definition(self) -> HandleOwner:
        """nvFuser has this method, and its programs call it."""
        return self._fd

    def _op(self, name: str, *args: object) -> Any:
        return self._fd._record(f"ops.{name}", args, {})

    def __eq__(self, other: object) -> Any:
        return isinstance(other, Handle) and self._fd is other._fd and self._ref == other._ref

    def __hash__(self) -> int:
        return hash(self._ref)


def _binary(name: str) -> Callable[[Handle, object], Any]:
    return lambda self, other: self._op(name, self, other)


def _both_ways(
    name: str,
) -> tuple[Callable[[Handle, object], Any], Callable[[Handle, object], Any]]:
    return _binary(name), lambda self, other: self._op(name, other, self)


class _Arithmetic(Handle):
    __slots__ = ()

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __pow__, __rpow__ = _both_ways("pow")
    __mod__, __rmod__ = _both_ways("mod")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__ = _binary("lt"), _binary("le")
    __gt__, __ge__ = _binary("gt"), _binary("ge")
    __hash__ = Handle.__hash__

    def __neg__(self) -> Any:
        return self._op("neg", self)

    def __abs__(self) -> Any:
        return self._op("abs", self)

    def __eq__(self, other: object) -> Any:
        """Two tensors, or two scalars, compare as handles. Mixed kinds and numbers record `eq`."""
        return self._op("eq", self, other) if self._is_comparable(other) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return (
            self._op("ne", self, other) if self._is_comparable(other) else not super().__eq__(other)
        )

    def _is_comparable(self, other: object) -> bool:
        return isinstance(other, _Arithmetic | Complex) and type(other) is not type(self)


class Tensor(_Arithmetic):
    __slots__ = ()

    @property
    def ndim(self) -> int:
        return self._size

    def shape(self) -> Vector:
        shape: Vector = self._op("shape", self)
        return shape

    def size(self, dim: int) -> Scalar:
        size: Scalar = self._op("size", self, dim)
        return size

    def __repr__(self) -> str:
        return f"Tensor(index={self.index}, ndim={self.ndim})"


class Scalar(_Arithmetic):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"Scalar(index={self.index})"


class Vector(Handle):
    __slots__ = ()

    @property
    def size(self) -> int:
        return self._size

    def at(self, index: int) -> Scalar:
        entry: Scalar = self._op("at", self, index)
        return entry

    __getitem__ = at

    def __iter__(self) -> Iterator[Scalar]:
        return map(self.at, range(self.size))

    def __repr__(self) -> str:
        return f"Vector(index={self.index}, size={self.size})"


HANDLES: dict[str, type[Handle]] = {"T": Tensor, "S": Scalar, "V": Vector}
