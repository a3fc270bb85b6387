"""Pipeline parallelism and microbatches: `parallelize(stages=, microbatches=)`.

Dynamo captures a call of the model as one graph, on the whole batch. That graph is cut into stages,
each stage is compiled like any other graph on its own mesh, and a schedule runs them on the
microbatches. These modules need no ranks:

- stages.py: resolves `stages` to the meshes, and to the mesh of each parameter and module.
- schedule.py: the order of each mesh's passes and transfers: 1F1B, interleaved or not.
- sizes.py: evaluates the graph's symbolic sizes, for the batch or for a microbatch.
- operators.py: finds the ATen operators behind a node of Dynamo's graph.
- batch_rules.py: tells how an operator's result depends on the batch.
- dataflow.py: which nodes of the graph matter, and which depend on weights or write in place.
- microbatches.py: rewrites the graph so that its microbatches add up to the whole batch's loss.
- split.py: cuts the graph into stages.
- loss.py: finds and marks the loss.
- graph.py: applies the modules above to a captured graph. planning/pipelines.py uses it too.

These run it:

- runner.py: takes over the model's calls, and provides `forward_backward`.
- program.py: compiles one stage for the sizes of a microbatch.
- batches.py: cuts a call's arguments into microbatches.
- place.py: this rank's mesh, and its peers in the others.
- execution.py: follows the schedule on this rank.
- tied_weights.py: lends a weight to the other meshes that read it.
- hooks.py: keeps the weights' gradient hooks from running twice.
- results.py: gives every rank the results, which one stage has computed.

What scripts do to the parameters of other stages is in ../eager/stages.py.
"""
