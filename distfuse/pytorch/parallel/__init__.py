"""`parallelize`: runs an unmodified `nn.Module` on a mesh.

A module and shardings by name go in. The module comes out with DTensor parameters, and with a
`forward` that Dynamo captures, and whose graphs go to backend.py. This package only states
shardings. mesh/ derives the collectives of data, tensor and sequence parallelism and of FSDP.

When `parallelize` is called:

- convert.py: the entry point, which checks the arguments and runs the steps below.
- layout.py, patterns.py: match name patterns to parameters, arguments and submodules.
- wildcards.py: does the reverse, and shortens lists of names to patterns.
- fsdp.py: FSDP (`fully_shard`): how a parameter is stored, and the all-gather before its use.
- parameters.py, parameter_shards.py: replace the parameters by DTensors.
- references.py: replaces them in the modules' own lists, sets and dictionaries too.
- meta/: gives values to a model on the meta device.
- eager/: makes what scripts do to those DTensors between steps act as in eager PyTorch.

When the model is called:

- entries.py, runner.py: take over the calls of the model and its submodules.
- arguments.py, model_index.py: put stand-ins in place of sharded arguments and parameters.
- shallow_copies.py: gives `copy.copy(model)` entries of its own.
- capture.py: calls the module under Dynamo, and is its backend.
- capture_time.py: spares Dynamo the bookkeeping that it would repeat for each layer.
- activations.py: the hook that annotates a submodule's output.
- checkpoints.py: a `checkpoint` that a graph break has left outside the graphs.
- recomputation.py: the hooks that mark a submodule for activation recomputation.
- fitting.py: fits the shardings of inputs and activations to the shapes of a call.

With stages or microbatches, pipeline/ cuts the captured graph and runs its schedule.

At any time:

- replicas/: makes and keeps replicated values equal on all ranks.
- integrations/: fits transformers, PEFT and accelerate to a parallelised model.
- shared_errors.py: raises on every rank an error that only some meet.
"""
