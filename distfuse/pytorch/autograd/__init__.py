"""Runs a traced graph's forward and backward programs as one node of autograd's graph.

backend.py hands the two graphs that AOTAutograd has traced to one of three runtimes, which run them
with lower/:

- local_graph.py: for `torch.compile`, on plain tensors.
- sharded_graph.py, with sharded_forward.py: for `parallelize`, on stand-ins.
- definition_graph.py: for `fd(*inputs)`, on shards.

The first two use deferred.py, which decides if a call holds all its logits, and lazy_tensor.py.
The last two share:

- backward.py: the backward pass, with each gradient's all-reduce, or reduce-scatter under FSDP.
- accumulation.py: `no_sync`, which defers those reductions across micro-batches.
- versions.py: notices a write to a tensor that a backward pass still needs.
- optimizers.py: hooks that catch an optimiser's step on stale parameters or partial gradients.
"""
