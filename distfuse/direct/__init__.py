"""nvFuser's `nvfuser_direct` frontend, as a layer over the older one in `frontend/`.

A program's calls become the same records, and its schedules the same loops and shardings.

- `definition`: `FusionDefinition`, which ties the others together. `caches` shares its executors.
- `executors`: the two ways to run a fusion. `profiler` and `validation` watch a run.
- `ops`, `schedule`, `multidevice`: `fd.ops`, `fd.sched`, and the calls for several devices.
- `fusion`, `values`: `fd.fusion`, and the handles of its tensors, scalars and axes.
- `placements`, `kernels`: what `execute` and `manual_execute` make of the scheduling calls.
- `meshes`, `shardings`: the axes of a mesh, and the sharding that each tensor has or inherits.
- `recording`: the calls so far. `scheduling` applies those that schedule, to a graph.
- `structure`: the key by which fusions compare equal.
- `traced_ops`, `script`, `enums`: the ops, the printed form and the enums that differ.
- `pytorch_utils`, `nvfuser_direct_version`, `idm`: further modules that programs import by name.
"""

from distfuse.direct import (
    idm,
    multidevice,
    nvfuser_direct_version,
    ops,
    pytorch_utils,
    schedule,
    script,
)
from distfuse.direct.caches import LRUCache, LruFusionCache
from distfuse.direct.definition import FusionDefinition
from distfuse.direct.enums import (
    CommunicatorBackend,
    DataType,
    IdMappingMode,
    MemoryType,
    ParallelType,
)
from distfuse.direct.executors import FusionExecutorCache, KernelExecutor
from distfuse.direct.fusion import Fusion
from distfuse.direct.multidevice import execute_with_dtensors
from distfuse.direct.profiler import PythonProfiler
from distfuse.direct.values import (
    BroadcastOp,
    Expr,
    IterDomain,
    Merge,
    ReshapeOp,
    Split,
    SqueezeOp,
    TensorView,
    Val,
)
from distfuse.frontend.descriptors import compute_contiguity, compute_tensor_descriptor
from distfuse.frontend.inspect.profile import FusionProfile, KernelProfile
from distfuse.frontend.nvfuser.scheduling.matmul_parameters import MatmulParams
from distfuse.frontend.nvfuser.scheduling.parameters import (
    CompileParams,
    HeuristicParams,
    LaunchParams,
    PointwiseParams,
    ReductionParams,
)
from distfuse.frontend.nvfuser.scheduling_enums import CacheOp, LoadStoreOpType, SchedulerType

__version__ = nvfuser_direct_version.NvfuserVersion("0.2.36")


def version() -> nvfuser_direct_version.NvfuserVersion:
    """The release of nvFuser whose API this follows. distfuse's own is `distfuse.version()`."""
    return __version__


def translate_fusion(fusion: Fusion) -> str:
    """A Python function that records the fusion's ops again."""
    return script.function(fusion.recording.records, fusion.recording.unsigned)


__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionProfile",
    "HeuristicParams",
    "IdMappingMode",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatmulParams",
    "MemoryType",
    "Merge",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "ReshapeOp",
    "SchedulerType",
    "Split",
    "SqueezeOp",
    "TensorView",
    "Val",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "execute_with_dtensors",
    "idm",
    "multidevice",
    "nvfuser_direct_version",
    "ops",
    "pytorch_utils",
    "schedule",
    "translate_fusion",
    "version",
]
