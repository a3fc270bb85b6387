"""Scaled dot-product attention, whose mask and score modification are functions, not tensors.

    s = score(scale * q @ k.mT)             in float32, or in float64 for float64 operands
    s = where(mask, s, -inf)
    log_sum_exp = logsumexp(s)              over the keys
    output = dropout(exp(s - log_sum_exp)) @ v

**Operands.** `Attention` takes q [B, H, Sq, D], k [B, Hk, Sk, D] and v [B, Hk, Sk, Dv] of one type,
the positions of the queries, i64 [Sq], and of the keys, i64 [Sk], and then its *captures*. Query
head h reads key head h // (H / Hk). It returns the output [B, H, Sq, Dv] and the log-sum-exp
[B, H, Sq], a natural logarithm in the scores' type. `AttentionBackward` takes the same operands,
then the output, its gradient and the log-sum-exp. It returns the gradients of q, k and v, and one
for each of its `capture_gradients`. Both ops are pure.

**Formulas.** The mask and the score are each a `Formula`: pointwise ops on the score, the two
positions and elements of the captures. Each axis of a capture follows an `Axis` of the scores and
has its extent, so a padding mask has the axes (BATCH, KEY). No axis broadcasts from extent 1.

**Positions.** They are iotas in a global graph, and are sharded with their sequence, so a formula
means the same on any shard or permutation. An offset, such as a KV cache's length, is a constant in
the formula, and may be symbolic.

**Rows without a key**, whose scores are all -inf, have an output of 0, a log-sum-exp of -inf and no
gradient. A large finite bias is no mask: a row that has it everywhere still averages the values.

**Partial results.** The backward pass takes its weights as exp(s - log_sum_exp), and each row's
correction as sum(output * gradient), from the operands as given. So it may run on some of the keys,
with the output and log-sum-exp of all. The same gives sinks, which need nothing of the op: the
caller adds the sink to the log-sum-exp, and rescales the output.

**Dropout.** The last capture is then i64 [B, H], a seed for each head. The weight of the query at
position i and the key at j is kept if a word of Philox(seed, offset 0, subsequence
(i & ~8) * 2**32 + (j & ~8)) is at least round(dropout * 2**32). It is word 2 * (i // 8 % 2) +
j // 8 % 2, since a thread of a tensor core holds those four weights, also when they are transposed.
That depends on no shape and no mesh.

- `formulas`: `Formula`, and its evaluation by PyTorch.
- `derivatives`: the derivatives of a score's formula.
- `masks`: what is provable of a mask, as a `Band` of diagonals.
- `kernels`: PyTorch's fused kernels.
- `op`: the two ops, with their factor rules and plain references.
- `library`: what the planner makes of them to call those kernels.
- `flash`: what it makes of them for our own kernels.
- `seeded`: the attention of `fd.ops` with dropout, whose mask is a kernel's own.
"""
