"""Cuts a joint graph into a forward and a backward graph, and decides what is saved between them.

- min_cut.py: the entry point. It marks what must be saved, and what must be recomputed, such as
  dropout masks and FSDP's all-gathers.
- overwritten.py: protects the backward pass from inputs that are written to.
- float8.py: lets the matmuls that read a tensor in float8 share its cast.
- saved_values.py: finds the minimum cut.
- halves.py: builds both graphs.

After the cut:

- early_gradients.py: moves the output layer's gradients into the forward pass.
- tangents.py: specialises the backward graph for the output gradients that arrive.
"""
