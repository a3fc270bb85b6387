"""Runs a traced function's forward and backward programs as one node of autograd's graph.

This does for `parallelize` and `fd(*inputs)` what AOTAutograd's runtime does for `torch.compile`,
but on sharded tensors. A Python function goes in, and a callable that records gradients comes out.
It traces with fx/ and runs the graphs with lower/.

- differentiable.py: traces the function, and runs it as a `torch.autograd.Function`.
- gradients.py: the backward pass, with each gradient's all-reduce, or reduce-scatter under FSDP.
- accumulation.py: `no_sync`, which defers those reductions across micro-batches.
- lazy_gather.py: sharded outputs that pass for plain tensors.
- optimizers.py: hooks that catch an optimiser's step on stale parameters or partial gradients.
"""
