"""nvFuser's `schedule` hook: its `fd.sched` calls go in, and a host program comes out.

`hooks.py` runs the hook. The schedule then goes through the same lowering in `codegen/` as an
automatic one. `scheduler` receives the calls, for the `scheduled_call` at hand, and `planning`
builds the program afterwards. In between, a hook takes one of two routes.

It may transform tensors by hand:

- `manual`: the calls, such as `split`, `cache_after` and `inline_most`.
- `scheduled_graph`, `tensor_view`, `iter_domain`: the graph, tensors and loop axes that they edit.
- `root_domain_map`: which axes of two tensors correspond.
- `grid_reduction`: splits a reduction across the grid into two kernels.
- `stages`, `nests`: turn the tensors and their loops into a `Schedule`.

Or it may apply an automatic scheduler, and edit its parameters:

- `automatic`: the calls, such as `compute_pointwise_heuristics` and `schedule`.
- `scheduler_types`: which of nvFuser's schedulers would take a fusion.
- `parameters`, `matmul_parameters`: nvFuser's public parameter classes.
- `heuristics`, `matmul_heuristics`: convert between those and our schedulers' own parameters.
"""
