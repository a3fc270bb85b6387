"""Traces a definition: recorded calls go in, and a graph of `ir/` primitives comes out.

`record/replay.py` drives a trace, and the functions in `ops/` do the work of each call.

- `records`: a call as plain data.
- `registry`: finds the function for a call, and checks the arguments against its signature.
- `tracer`: the graph builder that those functions write to.
- `promotion`: nvFuser's rules for the type that an op computes in.
- `updates`: writes to the definition's own inputs.
- `concrete`: the inputs for a trace of one call, with constant sizes.
"""
