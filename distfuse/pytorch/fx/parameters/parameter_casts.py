"""Inserts the casts for `parallelize(param_dtype=)` into a functional graph.

The model saw its parameters in that type, and so the graph was traced with such inputs. Its program
gets the parameters as they are stored, so this pass changes those inputs' types and casts them.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import fx

from distfuse import _torch
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import aten, example


def insert(graph: fx.Graph, stored: Mapping[int, torch.dtype]) -> None:
    """Casts the inputs at these positions, each just before its first use or FSDP's all-gather."""
    inputs, order = graph.find_nodes(op="placeholder"), {x: k for k, x in enumerate(graph.nodes)}
    for k, dtype in stored.items():
        node, traced = inputs[k], example(inputs[k])
        options = {"dtype": traced.dtype}
        markers.insert_for_readers(node, aten._to_copy.default, (), options, order.__getitem__)
        with _torch.detect_fake_mode(traced):
            node.meta["val"] = torch.empty_like(traced, dtype=dtype)
