"""The tensor IR, which the frontends produce, `mesh` partitions and `planner` turns into kernels.

A `Graph` is a list of immutable nodes in SSA form. A `Node` applies an `Op` to `Value`s and defines
new ones. Each value has a dtype and a shape, whose extents are integers or symbolic expressions.
Operands are never broadcast or promoted implicitly. `str(graph)` prints it:

    %0: f32[s0, 8] = Input[0]()
    %1: f32[s0] = Reduce[sum, (1,)](%0)
    %2: f32[s0, 8] = Broadcast[(s0, 8), (0,)](%1)
    %3: f32[s0, 8] = div(%0, %2)
    return %3

The kind of an op tells a pass what it may do with it:

- `Leaf` has no operands: an input, a constant or an iota.
- `Pointwise` is a C++ expression of the operands' elements at one index.
- `View` only moves elements, so inside a kernel it is index arithmetic. `Gather` does the same
  with an index that it reads from a tensor.
- `Reduce` combines elements along some axes.
- `Opaque` needs its operands whole in memory: a library call, a collective or a scatter.
- `Annotation` asks for a sharding or for chunking, and is consumed by `mesh`.

Every op declares a *factor rule*, which labels its axes as an einsum does. A matmul's is `(m, k),
(k, n) -> (m, n)`. That one rule checks the operands' shapes, infers the result's, and drives
sharding propagation: sharding `m` shards the result, and sharding `k`, which the result lacks,
leaves a partial sum on each rank.

The modules, each of which imports only those above it:

- `errors`, `locations`: the exceptions that users see, and the source lines that they name.
- `expand_formula`: turns a formula of attention into ordinary nodes.
- `environment`: reads the variables that choose a mode, such as DISTFUSE_MATMUL.
- `dtypes`: element types.
- `expr`, `guards`: symbolic integers, and the guards that decisions on them leave.
- `shapes`, `tensor_type`: shapes, indices, strided layouts, and the type of a value.
- `calling_convention`: what a caller asks of a program's inputs and outputs.
- `op`: the base classes of ops, and factor rules.
- `graph`: nodes, values and traversals.
- `placement`: meshes and shardings.
- `ops/`: the primitives.
- `simplify`, `builder`: algebraic laws, and the builder that applies them to each new node.
- `ranges`: bounds on the elements of integer tensors.
- `compose`: operations made of several primitives.
- `rewrite`, `specialise`: the graph rewriter, and the rewrites that fix sizes and inputs.
"""
