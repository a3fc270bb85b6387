"""Traces PyTorch programs into functional FX graphs of ATen operators, and transforms them.

A function goes in, and a forward and a backward graph come out, which lower/ turns into the IR.
AOTAutograd does the tracing, and backend.py calls the passes.

While tracing:

- primitives.py: replays an IR graph as PyTorch calls, so that it can be traced too.
- bincount.py: counts chosen experts without a graph break.
- decompositions.py: the operators that are traced as simpler ones.
- checks.py: eager's checks of arguments, which fake tensors would skip.
- layers/: traces equal layers once, and copies their nodes.
- grouped_matmul.py: a custom operator that differentiates the grouped matmul in every type.
- markers.py: custom operators that carry shardings and random state through a trace.

Passes, in order:

- strides.py: makes `as_strided` read from a dense tensor.
- permutations.py: turns scatters along a sort's order into gathers.
- index_ranges.py: removes the checks and masks that the indices of a sort or top-k cannot fail.
- partial_sums.py: adds up partial terms first, so that they are reduced once.
- attention/: puts one operator in place of each form of attention.
- parameter_layouts.py: runs the next passes, for the parameters' shardings and types.
- experts.py, with rows.py and gathered_weights.py: lets each rank route its own tokens to experts.
- side_weights.py: shards a replicated weight, such as LoRA's, like the one beside it.
- fsdp_gathers.py: all-gathers fully sharded parameters.
- parameter_casts.py: casts parameters to `param_dtype`.
- packed_qkv.py: shards a packed qkv weight by heads.
- overwritten.py: protects the backward pass from inputs that are written to.
- input_views.py: returns a view of an input that is written to as a view of that input.
- rng.py: makes random operators functions of a seed.
- float8.py: lets the matmuls that read a tensor in float8 share its cast.
- min_cut.py: partitions the joint graph, and decides what the backward pass recomputes: dropout
  masks and FSDP's all-gathers. saved_values.py finds the cut, and halves.py builds both graphs.
- early_gradients.py: moves the output layer's gradients into the forward pass.
- tangents.py: specialises the backward graph for the output gradients that arrive.

fx_meta.py reads the fake tensors on nodes, and sizes.py converts their symbolic sizes. writes.py
tells which operands an operator writes to, and interior.py which outputs lead to others.
symbolic.py caches the traces of code that Dynamo does not capture.
"""
