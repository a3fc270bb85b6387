"""A distributed multi-GPU fusion runtime. What this module exports is the public API.

A program enters through `frontend` (`FusionDefinition`) or `pytorch` (`torch.compile` and
`parallelize`), and becomes a graph of `ir`. `mesh` partitions it for one rank, `planner` cuts that
into kernels and collectives, `codegen` writes the kernels, and `runtime` compiles and runs them.
docs/architecture.md follows one program all the way.
"""

import importlib as _importlib
import typing as _typing

from distfuse import nvfuser_version, pytorch_utils
from distfuse.frontend.data_type import DataType
from distfuse.frontend.descriptors import compute_contiguity, compute_tensor_descriptor
from distfuse.frontend.fusion_definition import FusionDefinition, clone
from distfuse.frontend.handles import Scalar, Tensor, Vector
from distfuse.frontend.inspect.repro import logger
from distfuse.frontend.nvfuser.scheduling_enums import (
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
from distfuse.frontend.record.cache import (
    FusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    serialize,
)
from distfuse.hardware import Hardware
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch import choose_shardings, full_state_dict, parallelize, plan
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    distribute,
    from_dtensor,
    from_local,
)
from distfuse.version import VERSION as _VERSION

if _typing.TYPE_CHECKING:
    from distfuse import _C as _C
    from distfuse.frontend.inspect.profile import FusionProfile, KernelProfile
    from distfuse.frontend.nvfuser.scheduling.matmul_parameters import (
        CircularBufferOptions,
        ClusterDims,
        GemmTile,
        MatmulParams,
        MatMulTileOptions,
        MmaMacro,
        SupportedVectorization,
    )
    from distfuse.frontend.nvfuser.scheduling.parameters import (
        CompileParams,
        HeuristicParams,
        LaunchParams,
        PointwiseParams,
        ReductionParams,
        SchedulerHyperParameters,
    )
    from distfuse.pytorch.planning.report import PlanReport
    from distfuse.runtime.comm.simulation import simulate

# Few programs use these, so each is imported when one of its names is first asked for.
_DEFERRED = {
    "frontend.inspect.profile": ("FusionProfile", "KernelProfile"),
    "frontend.nvfuser.scheduling.matmul_parameters": (
        "CircularBufferOptions",
        "ClusterDims",
        "GemmTile",
        "MatmulParams",
        "MatMulTileOptions",
        "MmaMacro",
        "SupportedVectorization",
    ),
    "frontend.nvfuser.scheduling.parameters": (
        "CompileParams",
        "HeuristicParams",
        "LaunchParams",
        "PointwiseParams",
        "ReductionParams",
        "SchedulerHyperParameters",
    ),
    "pytorch.planning.report": ("PlanReport",),
    "runtime.comm.simulation": ("simulate",),
}

__version__ = nvfuser_version.NvfuserVersion(_VERSION)


def version() -> nvfuser_version.NvfuserVersion:
    return __version__


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "_C"})


if not _typing.TYPE_CHECKING:  # or a misspelt name would pass for one of these

    def __getattr__(name: str) -> object:
        if name == "_C":
            return _importlib.import_module("distfuse._C")
        for module, names in _DEFERRED.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(f"distfuse.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'distfuse' has no attribute {name!r}")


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
    "Hardware",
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
    "PlanReport",
    "PointwiseParams",
    "ReductionParams",
    "Scalar",
    "SchedulerHyperParameters",
    "SchedulerType",
    "SupportedVectorization",
    "Tensor",
    "Vector",
    "choose_shardings",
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
    "plan",
    "pytorch_utils",
    "serialize",
    "simulate",
    "version",
]
