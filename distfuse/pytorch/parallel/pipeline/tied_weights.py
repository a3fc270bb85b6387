"""Lends a weight to the other meshes that read it, as the last stage reads a tied embedding.

One mesh holds the parameter. Before each call it sends its shards to the readers, and after the
backward pass it adds their gradients to its own.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import Replicate, Shard

from distfuse import _torch
from distfuse.pytorch.autograd.accumulation import gradient_for
from distfuse.pytorch.parallel.pipeline.graph import PipelineGraph
from distfuse.pytorch.parallel.pipeline.place import Place
from distfuse.pytorch.parallel.pipeline.stages import moved
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.call import ModelCall
from distfuse.pytorch.stand_ins.tensor import StandIn
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, from_dtensor, own_shape

_AGREED = "_distfuse_lent_to"  # a weight's attribute: the readers that know its sharding, by shape


class TiedWeights:
    """Those of one call. `given` has the graph's arguments, by their placeholders."""

    def __init__(
        self, graph: PipelineGraph, place: Place, given: Mapping[fx.Node, Any], device: torch.device
    ) -> None:
        self._graph, self._place, self._given, self._device = graph, place, given, device
        # Each weight that another mesh reads, with its own mesh and that one.
        self._loans = [
            (x, holder, reader)
            for x, holder in graph.holders.items()
            for reader in sorted(graph.readers[x] - {holder})
        ]
        self._copies: dict[fx.Node, StandIn] = {}

    def borrow(self, call: ModelCall) -> Mapping[fx.Node, StandIn]:
        """Sends what this rank lends, and returns stand-ins for its copies of what it borrows."""
        self._agree_on_shardings()
        place, sends, receives = self._place, [], []
        for x, holder, reader in self._loans:
            parameter = parameter_of(self._given[x])
            shard = from_dtensor(parameter)
            if holder == place.index:
                sends.append((shard.local.detach().contiguous(), place.peers[reader]))
            elif reader == place.index:
                sharding = moved(shard.sharding, place.own)
                local = shard.local.new_empty(own_shape(shard.shape, sharding))
                receives.append((local, place.peers[holder]))
                copy = DistributedTensor(local, sharding, shard.shape).to_dtensor()
                (model,) = call.model.stand_ins(call.called, [parameter])
                in_use = model.alias.storage.in_use
                self._copies[x] = stand_ins.linked(
                    nn.Parameter(copy, parameter.requires_grad),  # type: ignore[arg-type]
                    self._graph.names[x],
                    in_use and moved(in_use, place.own),
                    model.dtype if model.dtype != parameter.dtype else None,
                )
        place.transfer(self._device, sends, receives, "a tied weight").wait()
        return self._copies

    def _agree_on_shardings(self) -> None:
        """Tells each reader, once, how a weight is cut. It may only have guessed that.

        A script can make a weight from another, which the ranks that lack it do without DTensor.
        """
        place, sends, receives, told = self._place, [], [], []
        for x, holder, reader in (loan for loan in self._loans if place.index in loan[1:]):
            parameter = parameter_of(self._given[x])
            if (key := (reader, *parameter.shape)) in (agreed := vars(parameter).get(_AGREED, ())):
                continue
            vars(parameter)[_AGREED] = (*agreed, key)
            dims = [getattr(placement, "dim", -1) for placement in parameter.placements]
            message = torch.tensor(dims, device=self._device)
            if holder == place.index:
                sends.append((message, place.peers[reader]))
            else:
                receives.append((message, place.peers[holder]))
                told.append((parameter, message))
        if sends or receives:
            place.transfer(self._device, sends, receives, "a tied weight's sharding").wait()
        for parameter, message in told:
            placements = [Replicate() if d < 0 else Shard(d) for d in message.tolist()]
            spec = _torch.new_dtensor_spec(parameter.device_mesh, placements, parameter)
            _torch.set_dtensor_spec(parameter, spec)

    def copies(self, reached: Container[fx.Node]) -> list[Tensor]:
        """Returns the parameters that this rank has borrowed, of those that get a gradient."""
        return [parameter_of(y) for x, y in self._copies.items() if x in reached]

    def return_gradients(self, reached: Container[fx.Node]) -> list[tuple[Tensor, Tensor]]:
        """Sends the copies' gradients, and returns those that arrive, each with its parameter."""
        place, sends, receives, returned = self._place, [], [], []
        for x, holder, reader in (loan for loan in self._loans if loan[0] in reached):
            if reader == place.index:
                gradient = _torch.local_tensor(gradient_of(parameter_of(self._copies[x])))
                sends.append((gradient.contiguous(), place.peers[holder]))
            elif holder == place.index:
                local = _torch.local_tensor(parameter := parameter_of(self._given[x]))
                receives.append((local.new_empty(local.shape), place.peers[reader]))
                returned.append((parameter, gradient_for(parameter, receives[-1][0])))
        place.transfer(self._device, sends, receives, "a tied weight's gradient").wait()
        return returned


def parameter_of(weight: Tensor) -> Any:
    """Returns the parameter that a graph's argument is, or stands for."""
    return weight.alias.storage.owner if isinstance(weight, StandIn) else weight


def gradient_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad
