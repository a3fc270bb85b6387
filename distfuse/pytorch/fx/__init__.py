"""Traces PyTorch programs into functional FX graphs of ATen operators, and transforms them.

A function goes in, and a forward and a backward graph come out, which lower/ turns into the IR.
AOTAutograd does the tracing, and backend.py calls the passes.

While tracing:

- primitives.py: replays an IR graph as PyTorch calls, so that it can be traced too.
- decompositions.py: the operators that are traced as simpler ones.
- checks.py: eager's checks of arguments, which fake tensors would skip.
- layers/: traces equal layers once, and copies their nodes.
- markers.py: custom operators that carry shardings and random state through a trace.
- symbolic.py: caches the traces of code that Dynamo does not capture.

Passes, roughly in order:

- strides.py: makes `as_strided` read from a dense tensor.
- experts/: simplifies the sorts, gathers and scatters of a mixture of experts, and shards it.
- input_views.py: returns a view of an input that is written to as a view of that input.
- attention/: puts one operator in place of each form of attention.
- parameters/: adds what follows from the parameters' shardings and types, such as FSDP's gathers.
- rng.py: makes random operators functions of a seed.
- partition/: cuts the joint graph into a forward and a backward graph.

What the passes share:

- fx_meta.py: answers questions about nodes, from their fake tensors.
- nodes.py: adds, copies and erases nodes.
- sizes.py: converts symbolic sizes to the IR's.
- writes.py: tells which operands an operator writes to.
- interior.py: tells which outputs lead to others.
"""
