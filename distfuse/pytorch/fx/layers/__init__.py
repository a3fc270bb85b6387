"""Traces equal layers once, so that a model's tracing time barely grows with its depth.

AOTAutograd takes about a millisecond for each operator. So backend.py hides a model's equal layers
from it, and puts copies of one traced layer into the graph that it gives back. The passes after
that see what they would have seen anyway, and still fuse and shard across layers.

- outline.py: replaces equal runs of nodes in Dynamo's graph by calls of one `Layer`.
- layer.py: such a call, which AOTAutograd records as one forward and one backward node.
- tracing.py: traces a layer and its gradients into ATen operators.
- opaque.py: the custom operator of those two nodes.
- inline.py: replaces them by copies of the traced nodes.
"""

from distfuse.pytorch.fx.layers.inline import inline
from distfuse.pytorch.fx.layers.outline import outline

__all__ = ["inline", "outline"]
