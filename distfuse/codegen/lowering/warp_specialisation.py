"""Gives each role its warps, and opens the gates at which they meet."""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import WARP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.lowered import Role
from distfuse.codegen.schedule import BLOCK, Axis, Binding
from distfuse.ir.expr import ceildiv


def with_roles(
    context: Context, roles: Sequence[Role], body: Sequence[k.Statement]
) -> Sequence[k.Statement]:
    """`body` keeps the block's first threads, and the block grows by the roles' warps."""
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
    number = k.Call("uniform({0})", (k.Position(thread.index // WARP, None),))
    return [k.LetIndex(warp, number), *body]


def with_open_gates(context: Context, body: Sequence[k.Statement]) -> Sequence[k.Statement]:
    if not context.gates:
        return body
    first = tuple(-x.index for b, x in context.parallel.items() if b in BLOCK and x.extent != 1)
    opening = [
        *(k.Primitive("prefetch_map", (x,)) for x in context.maps),
        *(k.Primitive("open_gates", (x, x.size, n)) for x, n in context.gates.items()),
    ]
    cluster = context.parallel.get(Binding.CLUSTER)
    meeting: list[k.Statement] = [k.Barrier()]
    if cluster and cluster.extent != 1:
        meeting += [k.Primitive("cluster_arrive"), k.Primitive("cluster_wait")]
    return [*k.when(first, *opening), *meeting, *body]
