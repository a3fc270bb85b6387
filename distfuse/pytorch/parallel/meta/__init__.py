"""Gives a model that was built on the meta device its values, without ever holding all of it.

Meta tensors have no data, so what `__init__` does to them is recorded, and repeated by
`parallelize` on a few tensors at a time.

- recording.py: watches `torch.device("meta")` from `import distfuse` on.
- history.py: what it records for each storage and each module.
- replay.py: repeats the recorded calls on real memory.
- initialisation.py: orders those calls and the modules' initialisers, and refuses what is unknown.
"""
