"""`plan`: estimates a model's training step for GPUs and ranks that need not exist.

A model, an example of its arguments and a layout go in, and a `PlanReport` comes out. The host
programs that it prices are those that `parallelize` would run. In order:

- capture.py: traces the model to a joint graph, as `parallelize` would, but without shardings.
- autocast.py: gives that trace the types that autocast would give it on a GPU.
- halves.py: applies a layout to the graph, and cuts it into a forward and a backward program.
- ranks.py: plans a program for every rank, and verifies that they cannot deadlock.
- step.py: puts both passes and the optimiser's step together.
- pipelines.py: does so for each stage of a pipeline, and plays its schedule.
- timeline.py: what one rank does and holds over time.
- optimizer.py: the size of an optimiser's state.
- report.py, picture.py: the result, as figures, text and SVG.
"""
