"""Makes what a script does to DTensor parameters and gradients between steps act as in eager.

DTensor alone loses `p.data = x` and writes to slices of a sharded axis, draws equal shards on the
CPU, and refuses plain operands and many operators. The tensors keep their type: the repairs are
installed in DTensor itself, and apply only on the meshes of parallelised models.

- dispatch.py: decides, for each operator, between DTensor's own dispatch and the three below.
- lists.py: runs the foreach and fused operators of optimisers straight on the shards.
- shard_views.py: views that cross shards, such as `p[:3]`, whose writes go back to the shards.
- fallback.py: runs an operator on whole tensors, and writes its results back to the shards.
- stages.py: comes first for a pipelined model's tensors, which most ranks lack.
- assignment.py: `p.data = x` and `p.grad = x`.
- wholes.py: converts between DTensors and whole tensors.
"""
