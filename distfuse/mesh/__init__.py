"""The SPMD partitioner: from a graph of global tensors to the graph that one rank runs.

`planner/planner.py` calls `partition.partition` before any other pass. Nothing here touches a
device or another rank. In pipeline order:

- `narrow_gathers` moves casts ahead of the reshards of inputs.
- `mesh_assignment` gives each node its mesh.
- `propagate` gives each node one of its `strategies`, and so decides what is resharded.
- `context/` adds the strategies of attention whose sequence is sharded, and lowers them.
- `experts/` does the same for layers of experts, in which each rank routes its own tokens.
- `reshard` chooses the collectives for a change of sharding, and prices them.
- `insert_reshards` builds the SPMD program (`spmd`), which all ranks share.
- `partial_sums` regroups sums, so that their partial terms share one collective.
- `replicas` finds the inputs whose memory layout may differ between ranks.
- `arithmetic` counts the FLOPs that ranks repeat.
- `overlap/` chunks and buckets the communication.
- `rank_builder` lowers the program for one rank, with `local_reshard` for each collective,
  `send_recv` between meshes, and `accumulate` for float16 partial sums.

`shards` has the geometry that all of them use, and `partition_types` the partitioner's argument and
result.
"""
