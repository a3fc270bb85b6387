"""Finds attention in an FX graph, and puts one operator in place of each of its passes.

backend.py calls `passes.unify` before the partition, and min_cut.py `passes.recompute_masks`.
lower/aten/attention.py lowers the operators.

- operators.py: the operators and their arguments.
- grouping.py: gives attention the key heads that a model has repeated.
- fused.py: replaces ATen's fused kernels.
- matching.py, written_out.py: find and replace attention that is written out as matmuls.
- flex.py: replaces FlexAttention.
- passes.py: the entry points.
"""
