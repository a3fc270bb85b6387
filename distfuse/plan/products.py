"""Which matrix products become kernels of our own, and which stay calls to cuBLAS."""

from __future__ import annotations

import os
from enum import Enum

from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.segment import Segment
from distfuse.ir.errors import DistfuseError


class Matmuls(Enum):
    AUTO = "auto"
    FUSED = "fused"
    LIBRARY = "library"

    @staticmethod
    def asked_for() -> Matmuls:
        name = os.environ.get("DISTFUSE_MATMUL") or "auto"
        if name not in [x.value for x in Matmuls]:
            raise DistfuseError(f"DISTFUSE_MATMUL is {name!r}. Set it to auto, fused or library.")
        return Matmuls(name)


def gains(merged: Segment, parts: list[Segment], gpu: GpuSpec) -> bool:
    return False
