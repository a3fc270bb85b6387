"""A distributed multi-GPU fusion runtime. What this module exports is the public API."""

from distfuse import nvfuser_version, pytorch_utils
from distfuse.frontend.cache import (
    FusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    serialize,
)
from distfuse.frontend.data_type import DataType
from distfuse.frontend.descriptors import compute_contiguity, compute_tensor_descriptor
from distfuse.frontend.fusion_definition import FusionDefinition, clone
from distfuse.frontend.handles import Scalar, Tensor, Vector
from distfuse.frontend.profile import FusionProfile, KernelProfile
from distfuse.frontend.repro import logger
from distfuse.frontend.scheduling.matmul_parameters import (
    CircularBufferOptions,
    ClusterDims,
    GemmTile,
    MatmulParams,
    MatMulTileOptions,
    MmaMacro,
    SupportedVectorization,
)
from distfuse.frontend.scheduling.parameters import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
    SchedulerHyperParameters,
)
from distfuse.frontend.scheduling_enums import (
    CacheOp,
    LoadStoreOpType,
    MatmulBufferingLoopLevel,
    MatmulCircularBufferingStrategy,
    MatmulTileRasterizationOrder,
    MatmulTilingStrategy,
    MemoryType,
    MmaMacroArch,
    ParallelType,
    SchedulerType,
)
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch import full_state_dict, parallelize
from distfuse.runtime.communicator import Communicator
from distfuse.runtime.device_mesh import DeviceMesh
from distfuse.runtime.distributed_tensor import (
    DistributedTensor,
    distribute,
    from_dtensor,
    from_local,
)
from distfuse.runtime.simulation import simulate
from distfuse.version import VERSION as _VERSION

__version__ = nvfuser_version.NvfuserVersion(_VERSION)


def version() -> nvfuser_version.NvfuserVersion:
    return __version__


__all__ = [
    "CacheOp",
    "CircularBufferOptions",
    "ClusterDims",
    "Communicator",
    "CompileParams",
    "DataType",
    "DeviceMesh",
    "DistfuseError",
    "DistributedTensor",
    "FusionCache",
    "FusionDefinition",
    "FusionProfile",
    "GemmTile",
    "HeuristicParams",
    "KernelProfile",
    "LaunchParams",
    "LoadStoreOpType",
    "MatMulTileOptions",
    "MatmulBufferingLoopLevel",
    "MatmulCircularBufferingStrategy",
    "MatmulParams",
    "MatmulTileRasterizationOrder",
    "MatmulTilingStrategy",
    "MemoryType",
    "MmaMacro",
    "MmaMacroArch",
    "ParallelType",
    "PointwiseParams",
    "ReductionParams",
    "Scalar",
    "SchedulerHyperParameters",
    "SchedulerType",
    "SupportedVectorization",
    "Tensor",
    "Vector",
    "clone",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "disable_automatic_serialization",
    "distribute",
    "enable_automatic_serialization",
    "from_dtensor",
    "from_local",
    "full_state_dict",
    "logger",
    "nvfuser_version",
    "parallelize",
    "pytorch_utils",
    "serialize",
    "simulate",
    "version",
]

from distfuse import _C as _C  # noqa: E402  (it copies the names above)
