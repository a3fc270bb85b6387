"""Warp specialisation: dispatches each warp to its role, and initialises the mbarriers.

`kernel.py` applies `specialise_warps` and `with_mbarrier_init` to a lowered body. Only matmuls and
attention have roles: their producer and consumer warps.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import WARP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.lowered import WarpRole
from distfuse.codegen.schedule import BLOCK, Axis, Binding
from distfuse.ir.expr import ceildiv


def specialise_warps(
    context: Context, roles: Sequence[WarpRole], body: Sequence[k.Statement]
) -> Sequence[k.Statement]:
    """Adds the roles' warps to the block. `body` keeps running on the block's first threads."""
    if not roles:
        return body
    own = context.parallel[Binding.BLOCK_X]
    starts, end = [], ceildiv(own.extent, WARP)
    for role in roles:
        starts.append(ceildiv(end, role.alignment) * role.alignment)
        end = starts[-1] + role.warps.extent
    thread = context.parallel[Binding.BLOCK_X] = Axis("thread", end * WARP)
    warp = Axis("warp", end)
    body = k.when(
        (own.extent - 1 - thread.index,), k.LetIndex(own, k.Position(thread.index, None)), *body
    )
    for role, start in zip(roles, starts):
        enter = k.LetIndex(role.warps, k.Position(warp.index - start, None))
        inside = (warp.index - start, start + role.warps.extent - 1 - warp.index)
        body = [k.If(inside, [enter, *role.body], body)]
    number = k.CudaExpr("warp_uniform({0})", (k.Position(thread.index // WARP, None),))
    return [k.LetIndex(warp, number), *body]


def with_mbarrier_init(context: Context, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
    """Starts the kernel with one thread initialising the mbarriers, while the others wait."""
    if not context.mbarriers:
        return body
    first = tuple(-x.index for b, x in context.parallel.items() if b in BLOCK and x.extent != 1)
    inits = [
        *(k.Primitive("prefetch_tensor_map", (x,)) for x in context.tensor_maps),
        *(k.Primitive("mbarrier_init", (x, x.size, n)) for x, n in context.mbarriers.items()),
    ]
    cluster = context.parallel.get(Binding.CLUSTER)
    sync: list[k.Statement] = [k.Barrier()]
    if cluster and cluster.extent != 1:
        sync += [k.Primitive("cluster_arrive"), k.Primitive("cluster_wait")]
    return [*k.when(first, *inits), *sync, *body]
