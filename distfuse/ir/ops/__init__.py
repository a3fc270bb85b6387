"""The primitives, each declared in one place with its factor rule and its PyTorch reference.

The frontends build graphs from these, except for the last group, which the partitioner adds.

- `leaves`: inputs, constants and iotas.
- `pointwise`, `random`: elementwise functions with their C++ expressions. `reference_math` has
  their references where PyTorch's own function will not do.
- `views`, `indexing`: data movement by index arithmetic, and by indices in a tensor.
- `reduce`: reductions.
- `attention/`: attention, with its mask and score modification as formulas.
- `library`, `scaled_matmul`, `scan_sort`, `fallback`, `seeds`: calls that PyTorch runs.
- `grouped_matmul`: a matmul for each group of rows, as in a mixture of experts.
- `experts`: the routing of tokens to experts, whose order it leaves open.
- `scan_sort_kernels`: the generated kernels that most scans and sorts become.
- `copies`: kernel boundaries and writes to arguments.
- `annotations`: requests for a sharding or for chunking.
- `collectives`, `chunks`: communication and loops over chunks, which only a rank's graph has.
  `peer` has the collectives that run inside kernels, and `ragged` those whose sizes depend on data.
"""
