"""`parallelize`: runs an unmodified `nn.Module` on a mesh.

A module and shardings by name go in. The module comes out with DTensor parameters, and with a
`forward` that traces the whole model and runs it through autograd/. This package only states
shardings. mesh/ derives the collectives of data, tensor and sequence parallelism and of FSDP.

When `parallelize` is called:

- convert.py: the entry point, which checks the arguments and runs the steps below.
- patterns.py: matches name patterns to parameters, arguments and submodules.
- fsdp.py: FSDP (`fully_shard`): how a parameter is stored, and the all-gather before its use.
- parameters.py, parameter_shards.py: replace the parameters by DTensors.
- meta/: gives values to a model on the meta device.
- eager/: makes what scripts do to those DTensors between steps act as in eager PyTorch.
- writes.py: tells which operands an operator writes to.

When the model is called:

- runner.py: replaces `forward`, and finds or makes the trace for a call.
- capture.py: one trace of the model.
- treedef.py, attributes.py: carry arguments, results and module attributes through a trace.
- replicas.py: gives every rank the first one's weights and random numbers.
- replica_check.py, replica_rota.py, sketch.py: check that arguments and replicas are equal.
"""
