"""Optimisations of a rank's graph, which run after partitioning and before layout assignment.

Each is a pure function from a graph to a graph, written as a rule for `ir.rewrite`. In order:

- `chunk_rows` runs a loss on a few rows of its logits at a time.
- `merge_checks` merges the layers' equal assertions about the inputs.
- `scans_and_sorts` turns scans, top-k, histograms and sorts of small keys into generated kernels.
- `short_scatters` turns a scatter of a few values into each row into comparisons, which fuse.
- `spread_scatters` spreads many atomic adds into a small table over several copies of it.
- `flash_attention` turns attention into generated kernels, with the `block_lists` of its masks.
- `library_attention` turns the rest into calls of PyTorch's kernels.
- `sink_permutes` moves permutations out from between collectives and matmuls.
- `peer_collectives` turns small collectives into ops that fuse, where there is peer memory.
- `gather_in_loads` moves a gather of tokens into the grouped matmuls that read them.
- `pad_matmuls` aligns the operands of large 16-bit matmuls for cuBLAS.
- `split_reductions` splits reductions that would leave most of the GPU idle.
"""
