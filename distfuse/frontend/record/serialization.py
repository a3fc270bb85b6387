"""Converts a definition's calls to and from the FlatBuffers bytes that a cache file holds.

`cache.py` passes calls here in the form that `portable.py` gives them. Ops, parameters and dtypes
are stored by name, so that a file outlives a change in their order.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from distfuse.frontend.trace.records import Argument, Ref
from distfuse.ir.dtypes import DType
from distfuse.ir.placement import Sharding
from distfuse.runtime.cache import schema_generated as schema
from distfuse.runtime.cache.file_format import CacheFileError, decoding, finished
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_DTYPES = {str(dtype.torch): dtype for dtype in DType}


class StoredCall(NamedTuple):
    name: str
    arguments: dict[str, Argument]  # by keyword, or by position as in "0"
    location: str


def pack_records(records: Sequence[StoredCall]) -> bytes:
    tables = [
        schema.RecordT(
            record.name,
            [_packed(argument, name) for name, argument in record.arguments.items()],
            os.fsencode(record.location),
        )
        for record in records
    ]
    return finished(schema.RecordsT(tables))


def unpack_records(content: bytes) -> list[StoredCall]:
    with decoding():
        return [
            StoredCall(
                record.name.decode(),
                {argument.name.decode(): _unpacked(argument) for argument in record.arguments},
                os.fsdecode(record.location),
            )
            for record in schema.RecordsT.InitFromPackedBuf(content).records
        ]


def _packed(argument: Argument, name: str | None = None) -> Any:
    kinds = schema.Value
    match argument:
        case None:
            kind, value = kinds.NONE, None
        case Ref():
            kind, value = kinds.Ref, schema.RefT(argument.kind, argument.index)
        case bool():
            kind, value = kinds.Bool, schema.BoolT(argument)
        case int():
            kind, value = kinds.Int, schema.IntT(argument)
        case float():
            kind, value = kinds.Real, schema.RealT(argument)
        case complex():
            kind, value = kinds.Complex, schema.ComplexT(argument.real, argument.imag)
        case DType():
            kind, value = kinds.DType, schema.DTypeT(str(argument.torch))
        case tuple():
            kind, value = kinds.Tuple, schema.TupleT([_packed(entry) for entry in argument])
        case Sharding(mesh):
            cuts = [schema.MeshAxesT(argument.axes_on(dim)) for dim in range(argument.ndim)]
            kind, value = kinds.Sharding, schema.ShardingT(mesh.ranks, mesh.shape, mesh.names, cuts)
    return schema.ArgumentT(name, kind, value)


def _unpacked(argument: Any) -> Argument:
    kinds, value = schema.Value, argument.value
    match argument.valueType:
        case kinds.NONE:
            return None
        case kinds.Ref:
            return Ref(value.kind.decode(), value.index)
        case kinds.Bool:
            return bool(value.value)
        case kinds.Int:
            return int(value.value)
        case kinds.Real:
            return float(value.value)
        case kinds.Complex:
            return complex(value.real, value.imag)
        case kinds.DType if value.name.decode() in _DTYPES:
            return _DTYPES[value.name.decode()]
        case kinds.Tuple:
            return tuple(map(_unpacked, value.entries))
        case kinds.Sharding:
            names = [name.decode() for name in value.names]
            mesh = DeviceMesh(torch.tensor(value.ranks.reshape(value.shape), device="cpu"), names)
            return mesh.sharding(*([names[axis] for axis in cut.axes] for cut in value.cuts))
    raise CacheFileError("it has an argument of a type that only a later distfuse knows")
