"""What only nvFuser's programs need: the scheduling hooks, `fd.sched` and `fd.segment`.

A recorded definition goes in, and the definitions or the plan to run in its place come out.

- `hooks`: runs a definition's hook for `execute`, and caches the result.
- `scheduling/`: the `schedule` hook, which decides a kernel's loops.
- `multidevice/`: the `multidevice_schedule` hook, which decides shardings.
- `unsimplified`, `axis_map`, `loop_domain`: the graph, the correspondence of axes, and the axis
  numbers that both hooks use.
- `scheduling_enums`: the public enums that hooks pass.
- `segments`: `fd.segment`.
"""
