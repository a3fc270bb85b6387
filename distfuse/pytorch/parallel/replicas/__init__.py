"""Makes replicated values equal on the ranks of a parallelised model, and checks that they stay so.

Its programs assume that they are equal, but a script may seed or load each rank differently.

- broadcast.py: gives every rank the first one's values.
- added.py: broadcasts the parameters that were added after `parallelize`.
- generators.py, coins.py: random numbers that Python code draws or branches on.
- set_order.py: the order in which a model's sets iterate.
- replica_check.py: checks a call's plain arguments, and the model's parameters and buffers.
- round_robin.py: chooses the few pieces of the model that each check reads.
- sketch.py: reduces a tensor to a few numbers, which the ranks compare.
"""
