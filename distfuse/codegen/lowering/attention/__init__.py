"""Lowers a `Flash` op (`ir/ops/attention/flash.py`) into a warp-specialised, persistent kernel.

One producer thread claims tiles, and loads each tile and its blocks by TMA. A consumer warpgroup
for each 64 rows multiplies the tile with a block, turns those scores into weights in its registers,
and adds up the block's rows by those weights. The producer's warpgroup gives its registers to the
consumers. The device functions are in `include/attention.cuh`.

- `stage`: the two roles, and their loops over tiles.
- `forward` and `backward`: what the consumers do for one tile.
- `consumer`: the statements that those two share.
- `scores`: masks and formulas, on the scores in a thread's registers.
- `fast_formulas`: cheaper forms of a formula's arithmetic.
- `pipelines`: the operands' tiles in shared memory.
- `tiles`: the order of the tiles, and which blocks each one visits.
"""
