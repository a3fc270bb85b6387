"""nvFuser's `FusionDefinition` frontend: a user's calls go in, and a runnable fusion comes out.

Each call on a definition, such as `fd.ops.add(x, y)`, becomes a record. Tracing the records builds
a graph of `ir/` primitives. The runtime receives a `Definition` that can trace them again for any
call, and plans and runs it (`runtime/jit/fusion.py`).

In the order of a definition's life:

- `fusion_definition`: the class that users write to. It ties the others together.
- `handles`: `Tensor`, `Scalar` and `Vector`, which the recording calls return.
- `record/`: turns calls into records, and shares one fusion among equal definitions.
- `ops/`: what each call means, as a function over primitives.
- `trace/`: the tracer that the ops write to, their registry, and type promotion.
- `nvfuser/`: the scheduling hooks and `fd.segment`.
- `autograd`: `fd(*inputs)`, a definition as a differentiable function.
- `gradient_traces`: traces and caches its gradients, with symbols for the sizes that change.
- `inspect/`: `explain`, profiles, checks and repro scripts.

`call`, `devices`, `data_type` and `descriptors` normalise what users pass. Imports run down the
order `fusion_definition`, `autograd`, `gradient_traces`, `inspect`, `nvfuser`, `record`, `ops`,
`trace`.
"""
