"""The public enums that differ from the older frontend's. The package re-exports the others."""

from enum import Enum

from distfuse.frontend import data_type
from distfuse.ir.errors import DefinitionError

DataType = Enum(
    "DataType",
    "Double Float Half BFloat16 Float8_e4m3fn Float8_e5m2 ComplexFloat ComplexDouble Int Int32 "
    "Int16 Int8 UInt8 Bool Null UInt64 Index Float8_e8m0fnu Float4_e2m1fn Float4_e2m1fn_x2",
)
setattr(DataType, "__repr__", Enum.__str__)  # noqa: B010
ParallelType = Enum(
    "ParallelType",
    "mesh_x mesh_y mesh_z stream grid_x grid_y grid_z block_x block_y block_z mma serial tma "
    "unroll unswitch vectorize",
)
MemoryType = Enum("MemoryType", "local shared global symmetric tensor")
CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")
IdMappingMode = Enum("IdMappingMode", "exact almost_exact broadcast permissive loop")

# These say where a loop runs outside a kernel: on a mesh's axis, or in chunks on streams.
HOST_PARALLEL = (ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z, ParallelType.stream)


def needs_blackwell(what: object) -> str:
    return f"{what} needs a Blackwell GPU, and distfuse has no kernels for Blackwell's features"


def recorded_type(dtype: DataType) -> data_type.DataType:
    """The type that records hold. UInt64 is only ever passed along, so it is held as Int."""
    if dtype in (DataType.Index, DataType.UInt64):
        return data_type.DataType.Int
    if dtype.name not in data_type.DataType.__members__:
        raise DefinitionError(f"{needs_blackwell(dtype)}.")
    return data_type.DataType[dtype.name]
