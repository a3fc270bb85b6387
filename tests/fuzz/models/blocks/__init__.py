"""The modules that composed models consist of. Each maps [rows, length, width] to the same shape.

`layers` has ordinary ones. In each of the other files, a block shows one habit of real models.
"""

from tests.fuzz.models.blocks import (
    autograd,
    graph_breaks,
    hooks,
    layers,
    randomness,
    reads,
    structure,
    writes,
)
from tests.fuzz.models.blocks.block import Block


def _blocks_of(*files):
    return {
        name: x
        for file in files
        for name, x in vars(file).items()
        if isinstance(x, type) and issubclass(x, Block) and x.__module__ == file.__name__
    }


LAYERS = _blocks_of(layers)
HABITS = _blocks_of(autograd, graph_breaks, hooks, randomness, reads, structure, writes)
BLOCKS = LAYERS | HABITS
