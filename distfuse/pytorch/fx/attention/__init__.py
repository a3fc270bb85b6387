"""Finds attention in an FX graph, and puts one operator in place of each of its passes.

backend.py calls `passes.unify` before the partition, and min_cut.py `passes.recompute_masks`.
lower/aten/attention.py lowers the operators.

- operators.py: the two operators.
- nodes.py: adds nodes with their fake tensors.
- grouping.py: gives attention the key heads that a model has repeated.
- fused.py: replaces ATen's fused kernels.
- passes.py: the entry points.
"""
