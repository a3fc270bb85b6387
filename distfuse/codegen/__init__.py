"""From a segment of the graph to CUDA C++: schedulers choose, one lowering does the rest."""
