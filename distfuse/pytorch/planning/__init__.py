"""Plans a model for GPUs and ranks that need not exist.

- capture.py: traces the model to a joint graph, as `parallelize` would, but without shardings.
- halves.py: applies a layout to that graph, and cuts it into a forward and a backward program.
"""
