"""What code generation hands to a backend: one kernel's text, and the headers it includes."""

from dataclasses import dataclass
from pathlib import Path

INCLUDE_DIR = Path(__file__).parent / "include"


@dataclass(frozen=True, slots=True)
class TmaTile:
    """What one bulk copy brings."""

    itemsize: int
    extents: tuple[int, ...]  # from the fastest axis up
    swizzled: bool = False  # as products.cuh says; a row then has 128 bytes


@dataclass(frozen=True, slots=True)
class KernelSource:
    """One `extern "C"` kernel in `namespace df`. Equal sources are the same kernel."""

    name: str
    text: str
    signature: str  # a `struct` code per parameter; "P" is a pointer, and "T" a tensor map
    block: tuple[int, int, int]
    shared_bytes: int  # all shared memory is dynamic
    cluster: int = 1  # how many blocks, consecutive along x, run together
    uses_pdl: bool = False  # before the stream's last kernel has ended, which it then awaits
    tma_tiles: tuple[TmaTile, ...] = ()  # of the tensor maps
    needs_wgmma: bool = False
