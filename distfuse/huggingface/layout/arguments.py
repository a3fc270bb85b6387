"""The body of `shardings`, which gives `parallelize` its three mappings for a model and a mesh."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from distfuse.huggingface.layout import experts, stages, structure, tp_plan
from distfuse.huggingface.layout.layers import Axes, layers_of
from distfuse.ir.errors import ShardingError
from distfuse.pytorch.parallel.wildcards import as_patterns
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_AXES = {
    "pp": "pipeline parallelism",
    "dp": "data parallelism",
    "ep": "expert parallelism",
    "cp": "context parallelism",
    "tp": "tensor and sequence parallelism",
}
_WITHOUT_BATCH = ("cache_position", "logits_to_keep")  # Both list positions in the sequence.


def shardings(
    model: nn.Module, mesh: DeviceMesh, *, sequence_parallel: bool = True, virtual_stages: int = 1
) -> dict[str, Any]:
    """Returns `parallelize`'s keyword arguments `shardings`, `inputs` and `activations`.

    The mesh's axis "dp" shards the batch, "ep" the experts and the batch, and "cp" the sequence
    throughout. Its axis "tp" shards attention, MLPs, each expert and the vocabulary, and with
    `sequence_parallel` also the sequence between blocks. Any axis may be absent. The model may be
    on the meta device or wrapped by PEFT. It is not changed, and nothing is sent.

    With an axis "pp" of several ranks, the result also has `stages`. Each rank along it gets
    `virtual_stages` runs of blocks, which the interleaved schedule takes in turns.
    """
    if not isinstance(model, nn.Module) or not isinstance(mesh, DeviceMesh):
        raise TypeError(
            "shardings takes a model and a distfuse.DeviceMesh, not a "
            f"{type(model).__name__} and a {type(mesh).__name__}."
        )
    if type(virtual_stages) is not int or virtual_stages < 1:
        raise ValueError(
            f"shardings: virtual_stages is a positive integer, not {virtual_stages!r}."
        )
    if unknown := [name for name in mesh.names if name not in _AXES]:
        known = ", ".join(f"{name!r} for {use}" for name, use in _AXES.items())
        raise ShardingError(
            f"shardings has no use for the mesh axis {unknown[0]!r}. It knows {known}: "
            "give DeviceMesh these as names=."
        )
    batch = [name for name in mesh.names if name in ("dp", "ep")]
    used = {name for name, ranks in zip(mesh.names, mesh.shape) if ranks > 1}
    axes, between = _tensor_parallel(model) if used & {"cp", "tp"} else ({}, [])
    if "cp" in used and not between:
        raise ShardingError(
            f"shardings finds no transformer blocks in {type(model).__name__}, whose sequence the "
            "mesh axis 'cp' could shard. Leave that axis out, or give parallelize activations=."
        )
    sequence = [x for x in (("cp", "tp") if sequence_parallel else ("cp",)) if x in used]

    parameters = dict(model.named_parameters(remove_duplicate=False))
    by_expert = dict.fromkeys(experts.stacked_experts(model), 0)
    if "ep" in used and not by_expert:
        raise ShardingError(
            f"shardings finds no parameters that stack experts in {type(model).__name__}, for the "
            "mesh axis 'ep' to shard. Name that axis 'dp' to shard only the batch."
        )
    cuts = {name: x for name, x in (("tp", axes), ("ep", by_expert)) if name in used}
    by_name = {
        name: mesh.sharding(*map(dims.get, range(x.ndim)))
        for name, x in parameters.items()
        if (dims := {cut[x]: axis for axis, cut in cuts.items() if x in cut})
    }
    by_module = {name: mesh.sharding(batch, sequence) for name in between if sequence}
    # `parallelize` ignores what a pattern matches inside another of its matches.
    inner = tuple(f"{name}." for name in between)
    modules = [name for name, _ in model.named_modules() if not name.startswith(inner)]
    return {
        "shardings": as_patterns(by_name, parameters),
        "inputs": dict.fromkeys(_batched_arguments(model) or ["*"], mesh.sharding(batch)),
        "activations": as_patterns(by_module, modules),
        **({"stages": stages.stages_of(model, mesh, virtual_stages)} if "pp" in used else {}),
    }


def _tensor_parallel(model: nn.Module) -> tuple[Axes, list[str]]:
    """Returns the axes to shard, and the modules whose outputs are sharded by sequence."""
    layers, styles = layers_of(model), tp_plan.styles_of(model)
    blocks = structure.blocks_of(model, layers)
    axes: Axes = {}
    for branch in (branch for branches in blocks.values() for branch in branches):
        if not any(layer.name in styles for layer in (*branch.first, branch.last)):
            axes |= branch.last.rowwise
            for layer in branch.first:
                axes |= layer.colwise
    axes |= tp_plan.planned(model, layers, styles) | experts.within_experts(model)
    vocabulary = tp_plan.vocabulary_layers(model, layers)
    for layer in vocabulary:
        axes |= layer.rowwise if layer.is_embedding else layer.colwise
    by_sequence = structure.transformer_blocks(model, blocks)
    embeddings = {layer.name for layer in vocabulary if layer.is_embedding and by_sequence}
    return axes, [*sorted(embeddings), *by_sequence]


def _batched_arguments(model: nn.Module) -> list[str]:
    """Returns the arguments of `forward` that may be tensors, whose first axis is the batch."""
    declared = dict(inspect.signature(model.forward).parameters)
    inner = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), model)
    if any(p.kind is p.VAR_KEYWORD for p in declared.values()):  # A wrapper passes them on.
        declared |= inspect.signature(inner.forward).parameters
    return [
        name
        for name, p in declared.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and name not in _WITHOUT_BATCH
        and (p.annotation is p.empty or "Tensor" in str(p.annotation))
    ]
