"""Makes an output that is a view of a mutated input a view of that input again.

Functionalisation turns `cache[:, pos] = k; return cache[:, :n]` into a view of a new tensor, which
is also copied into `cache`. A plan would have to store all of that tensor. backend.py calls
`restore`, and then takes such views of the input itself, after the program has written to it.
"""

from __future__ import annotations

from torch import fx

from distfuse.pytorch.fx.fx_meta import aten, views_under


def restore(graph: fx.Graph) -> None:
    """Rewrites an inference graph.

    After a partition it would be wrong, since that merges `y = x + 1` with `x += 1`.
    """
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    inputs = {node.args[1]: node.args[0] for node in copies if _is_computed(node.args[1])}
    output = graph.output_node()

    def restored(node: fx.Node) -> fx.Node:
        result = None
        for view in views_under(node):
            if view in inputs:
                result = inputs[view]
            elif result is not None:
                result, base = graph.node_copy(view), result
                result.update_arg(0, base)
        return result or node

    with graph.inserting_before(output):
        output.args = fx.map_arg(output.args, restored)


def _is_computed(node: fx.Node) -> bool:
    return views_under(node)[0].op == "call_function"
