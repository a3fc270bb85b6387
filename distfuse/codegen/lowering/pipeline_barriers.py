"""The mbarriers of a multi-stage pipeline in shared memory, between a producer and its consumers.

`matmul/smem_pipeline.py` and `attention/pipelines.py` add the tiles and the loads.

Each pipeline stage has a "full" and an "empty" mbarrier.
Iteration i uses pipeline stage s = i % num_stages, for the n-th time, where n = i // num_stages.
The producer waits for phase n - 1 of empty[s] and then loads, which completes phase n of full[s].
The consumers wait for that phase, run their MMAs, and arrive on empty[s]. With two pipeline stages:

    i   the producer waits for   its loads complete, and    the consumers' release
                                 the consumers wait for     completes
    0   nothing                  full[0], phase 0           empty[0], phase 0
    1   nothing                  full[1], phase 0           empty[1], phase 0
    2   empty[0], phase 0        full[0], phase 1           empty[0], phase 1
    3   empty[1], phase 0        full[1], phase 1           empty[1], phase 1
    4   empty[0], phase 1        full[0], phase 2           empty[0], phase 2

A wait names only the parity of its phase. On a new mbarrier, a wait for parity 1 returns at once,
so the first iterations need no special case. Since wgmma is asynchronous, its consumers release
iteration i only after they have issued the MMAs of i + 1, or at the end of an output tile.
"""

from __future__ import annotations

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.lowering.context import Context
from distfuse.ir.expr import Int


class PipelineBarriers:
    """A pipeline's mbarriers, with the arrivals that fill a stage and those that empty it."""

    def __init__(self, context: Context, num_stages: int, fills: int, releases: int) -> None:
        self.num_stages = num_stages
        self.full = context.mbarrier_array("full", num_stages, fills)
        self.empty = context.mbarrier_array("empty", num_stages, releases)

    def producer_acquire(self, iteration: Int) -> k.Statement:
        parity = (iteration // self.num_stages + 1) % 2
        return k.Primitive("mbarrier_wait", (self.empty, iteration % self.num_stages, parity))

    def producer_expect(self, iteration: Int, nbytes: int) -> k.Statement:
        """Arrives, and announces the bytes that TMA will deliver."""
        index = iteration % self.num_stages
        return k.Primitive("mbarrier_arrive_expect_tx", (self.full, index, nbytes))

    def consumer_wait(self, iteration: Int) -> k.Statement:
        parity = iteration // self.num_stages % 2
        return k.Primitive("mbarrier_wait", (self.full, iteration % self.num_stages, parity))

    def consumer_arrive(self, iteration: Int) -> k.Statement:
        return k.Primitive("mbarrier_arrive", (self.empty, iteration % self.num_stages))
