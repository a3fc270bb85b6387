"""Divides a model's blocks among the ranks along the mesh axis "pp", for `parallelize(stages=)`.

The stages get about equally many weights to multiply by, so the last has fewer blocks if the output
layer is large. A parameter outside the blocks goes with the block that is listed before it.
"""

from __future__ import annotations

import glob
import itertools
from collections.abc import Mapping, Sequence

from torch import nn

from distfuse.huggingface.layout import structure
from distfuse.huggingface.layout.layers import layers_of
from distfuse.ir.errors import ShardingError
from distfuse.pytorch.parallel.wildcards import by_last_digit
from distfuse.runtime.tensor.device_mesh import DeviceMesh


def stages_of(model: nn.Module, mesh: DeviceMesh, virtual_stages: int) -> dict[str, DeviceMesh]:
    axis = mesh.names.index("pp")
    meshes = [DeviceMesh(part, mesh.names) for part in mesh.grid().split(1, axis)]
    layers, count = layers_of(model), len(meshes) * virtual_stages
    found = structure.blocks_of(model, layers)
    # Where blocks lie within others, as in a stage of a Swin transformer, the inner ones count.
    blocks = structure.transformer_blocks(model, found) or [*found]
    if len(blocks) < count:
        raise ShardingError(
            f"shardings finds {len(blocks)} blocks in {type(model).__name__}, too few for {count} "
            "stages. Give the mesh axis 'pp' fewer ranks, or give parallelize stages=."
        )
    lookups = {layer.name for layer in layers.values() if layer.is_embedding}
    numbers = {name: k for k, name in enumerate(blocks)}
    block_of, work, k = {}, [0] * len(blocks), 0
    for name, x in model.named_parameters(remove_duplicate=False):
        block_of[name] = k = next((numbers[y] for y in _parents(name) if y in numbers), k)
        work[k] += x.numel() * lookups.isdisjoint(_parents(name))
    starts = _starts(work, count)
    stage_of = [sum(start <= k for start in starts) - 1 for k in range(len(blocks))]
    chosen = {name: stage_of[k] % len(meshes) for name, k in block_of.items()}
    last = len(meshes) - 1
    patterns = {pattern: meshes[k] for pattern, k in _patterns(chosen).items() if k != last}
    return patterns | {"*": meshes[last]}


def _parents(name: str) -> list[str]:
    """Returns the modules around a parameter, the outermost first."""
    return [*itertools.accumulate(name.split(".")[:-1], "{}.{}".format)]


def _starts(work: Sequence[int], count: int) -> list[int]:
    """Returns the first block of each stage."""
    before, starts = [0, *itertools.accumulate(work)], [0]
    for left in range(count - 1, 0, -1):
        done = before[starts[-1]]
        share = done + (before[-1] - done) / (left + 1)
        choices = range(starts[-1] + 1, len(work) - left + 1)
        starts.append(min((abs(before[k] - share), k) for k in choices)[1])
    return starts


def _patterns(chosen: Mapping[str, int]) -> dict[str, int]:
    """Names the outermost modules that lie on one mesh, with ranges for their numbers."""
    used: dict[str, set[int]] = {}
    for name, k in chosen.items():
        for parent in _parents(name):
            used.setdefault(parent, set()).add(k)
    whole = {
        next((x for x in _parents(name) if len(used[x]) == 1), name): k
        for name, k in chosen.items()
    }
    return by_last_digit({glob.escape(name): k for name, k in whole.items()})
