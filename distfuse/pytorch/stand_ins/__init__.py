"""Stand-ins: tensors of the global shapes, which let unmodified Python work on sharded values.

While a parallelised model runs, its parameters are stand-ins, and so is each sharded value that
leaves a graph. Dynamo and autograd take them for plain tensors. autograd/ unwraps them for a
compiled graph, and an operator that Python calls on one runs as a program of its own.

- call.py: the running call of a parallelised model, which the layers below it consult.
- storage.py: the elements behind a stand-in and its views.
- eager.py: runs one operator on shards, or on whole tensors if it has to.
- tensor.py: `StandIn`, the tensor subclass.
- metadata.py: the plain tensor without data that Dynamo traces in a stand-in's place.
- script.py: keeps results sharded in the code that follows a call, such as a trainer's loss.
"""
