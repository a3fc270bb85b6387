"""Adds to a graph what follows from its parameters' shardings and types.

The model was traced on whole tensors, as if for one process. parameter_layouts.py is the entry
point. It runs ../experts/routing.py, and then these:

- partial_sums.py: adds up partial terms first, so that they are reduced once.
- side_weights.py: shards a replicated weight, such as LoRA's, like the one beside it.
- fsdp_gathers.py: all-gathers fully sharded parameters.
- packed_qkv.py: shards a packed qkv weight by heads.
- parameter_casts.py: casts parameters to `param_dtype`.
"""
