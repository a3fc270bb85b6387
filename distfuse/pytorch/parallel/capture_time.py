"""Shortens Dynamo's capture of a deep model, without changing what it captures or notices.

Dynamo follows every layer's Python anew. Much of that time goes to bookkeeping whose result is the
same for all layers, such as the text of a stack trace. capture.py installs `shortened` around each
capture, so a call that captures nothing pays nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import fx

from distfuse import _dynamo
from distfuse.runtime.jit import gc_pause

# Dynamo reads these for each instruction, node or guard. None changes during a capture.
_OFTEN_READ = (
    "verbose",
    "dynamo_profiler",
    "issue_3_13_0_warning",
    "use_graph_deduplication",
    "track_nodes_for_deduplication",
    "skip_nnmodule_hook_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "max_saved_pointers_for_recursive_dict_tags_check",
)


_GRAPHS: list[bool] = []  # whether each graph of the running capture has gradients


def note(graph: fx.Graph) -> None:
    values = (x.meta.get("example_value") for x in graph.nodes if x.op != "placeholder")
    _GRAPHS.append(torch.is_grad_enabled() or any(getattr(x, "requires_grad", 0) for x in values))


@contextlib.contextmanager
def shortened() -> Iterator[None]:
    """Dynamo holds its lock during a capture, so no other capture sees these changes."""
    _GRAPHS.clear()
    with (
        gc_pause.paused(),
        _dynamo.dynamo_settings_read_once(_OFTEN_READ),
        _dynamo.stack_traces_formatted_once(),
        _dynamo.guard_locations_formatted_once(),
        _dynamo.without_naming_aliased_arguments(),
        _dynamo.without_needless_guards_on_hooks(lambda: any(_GRAPHS) or not _GRAPHS),
    ):
        yield
