"""The passes for a mixture of experts, which sorts its tokens and multiplies each group apart.

They go by operators, and know no model. mesh/experts/ turns their result into collectives.

While tracing:

- bincount.py: counts chosen experts without a graph break.
- grouped_matmul.py: a custom operator that differentiates the grouped matmul in every type.

On any graph:

- permutations.py: turns scatters along a sort's order into gathers.
- index_ranges.py: removes the checks and masks that the indices of a sort or top-k cannot fail.

On a mesh:

- gathered_weights.py: turns `bmm(weights[keys], rows)` into a grouped matmul.
- routing.py: lets each rank route its own tokens, where nothing depends on their sorted order.
- keys.py, rows.py: its tests of the keys and offsets, and of what treats each row alone.
"""
