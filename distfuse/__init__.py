"""A distributed multi-GPU fusion runtime. What this module exports is the public API."""

from distfuse.frontend.cache import FusionCache
from distfuse.frontend.data_type import DataType
from distfuse.frontend.fusion_definition import FusionDefinition
from distfuse.frontend.handles import Scalar, Tensor, Vector
from distfuse.ir.errors import DistfuseError
from distfuse.runtime.communicator import Communicator
from distfuse.runtime.device_mesh import DeviceMesh
from distfuse.runtime.distributed_tensor import DistributedTensor, distribute, from_local

__all__ = [
    "Communicator",
    "DataType",
    "DeviceMesh",
    "DistfuseError",
    "DistributedTensor",
    "FusionCache",
    "FusionDefinition",
    "Scalar",
    "Tensor",
    "Vector",
    "distribute",
    "from_local",
]
