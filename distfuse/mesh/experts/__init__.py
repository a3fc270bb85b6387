"""Partitions layers of experts (`ir/ops/experts.py`), so that each rank routes its own tokens.

A tensor of sorted rows has the placement `Routed` along every mesh axis that shards the tokens.
Ops that treat each row alone pass that placement on (`strategies.py`), and nothing reshards it.

- `rule` gives `propagate` the strategies of the ops that make and read such rows.
- `lowering` builds one rank's part of those ops: a local sort, gathers and grouped matmuls.
- `rows` keeps track of how many rows the rank has in each layer.
- `exchange` moves the rows to the ranks of their experts and back, under expert parallelism.
- `lookups` uses the same ops for a lookup with sharded indices into a sharded table.
- `overlap` puts independent work, such as a shared expert, behind those all-to-alls.
"""
