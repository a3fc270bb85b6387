"""Runs the graphs that AOTAutograd makes of a parallelised model, on this rank's shards.

backend.py traces every graph on global shapes, as if for one process. `ShardedGraph` adds what is
left: FSDP's all-gathers in the joint graph, and a function that unwraps stand-ins (stand_ins/) on
the way in. The passes themselves are in sharded_forward.py and backward.py.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse._torch import DisableTorchFunctionSubclass
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd import optimizers, versions
from distfuse.pytorch.autograd.accumulation import GradientSync, gradient_for
from distfuse.pytorch.autograd.backward import BackwardPass, Primal
from distfuse.pytorch.autograd.deferred import Variants
from distfuse.pytorch.autograd.sharded_forward import STARTING, Forward, Pass, VariantForward
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.fx.interior import interior_outputs
from distfuse.pytorch.fx.parameters import parameter_layouts
from distfuse.pytorch.fx.partition import early_gradients, tangents
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.stand_ins import eager
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.call import Log, current
from distfuse.pytorch.stand_ins.tensor import ParameterStandIn, StandIn
from distfuse.runtime.jit.aliasing import are_apart, overlapping
from distfuse.runtime.jit.weights import Weights
from distfuse.runtime.tensor.distributed_tensor import (
    from_dtensor,
    with_local,
)

Function = Callable[..., Sequence[Any]]


class ShardedGraph:
    """One graph of stand-ins and plain tensors. `names` name its `inputs` in messages.

    Only the kinds of the inputs count here, and the shardings of the parameters. Other stand-ins
    may have another sharding in each call. `plain` lists the parameters that are no DTensors.
    `is_whole` says that the graph is all of a call of the whole model.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        names: Sequence[str],
        ranks_per_sample: int,
        plain: Sequence[int],
        *,
        is_whole: bool,
        cuda_graphs: bool,
    ) -> None:
        self._cuda_graphs = cuda_graphs
        self._names, self._ranks_per_sample, self._is_whole = names, ranks_per_sample, is_whole
        kinds = [*enumerate(inputs)]
        storages = {k: x.alias.storage for k, x in kinds if isinstance(x, ParameterStandIn)}
        self.parameters, self._plain = [*storages, *plain], plain
        self._stored = {k: getattr(x.value, "sharding", None) for k, x in storages.items()}
        self._stored.update(dict.fromkeys(plain))
        self._in_use = {k: x.in_use for k, x in storages.items() if x.in_use}
        self._cast_from = {k: x.value.dtype for k, x in storages.items() if x.casts}
        self._others = [k for k, x in kinds if isinstance(x, Tensor) and k not in self._stored]
        self._interior = interior_outputs(module.graph)
        self._packed: dict[int, Sharding] = {}
        self.written: set[int] = set()
        self._direct: list[int] = []  # the parameters that autograd sees, the DTensors first
        self._known: tuple[list[Any], Weights | None] = [], None  # with their DTensors' specs
        self._is_supported, self._has_backward = True, False
        self._variants: Variants | None = None

    def prepare(self, graph: fx.Graph) -> None:
        """Adds the reshards and casts of parameters to a joint graph or an inference graph."""
        layouts = self._names, self._stored, self._in_use, self._cast_from
        self._packed = parameter_layouts.apply(graph, *layouts, is_whole=self._is_whole)
        fallback_rules.note_head_ranks(graph, self._ranks_per_sample)

    def prepare_halves(self, forward: fx.Graph, backward: fx.Graph, visible: int) -> None:
        meshes = {x.mesh for x in self._stored.values() if x}
        if len(meshes) != 1:
            return
        shardings = self._stored, self._stored | self._in_use
        if early := early_gradients.add(forward, backward, visible, *shardings):
            self._variants = Variants(early, forward, cuda_graphs=self._cuda_graphs)

    def forward(self, module: fx.GraphModule, visible: int | None) -> Callable[[list[Any]], Any]:
        """Returns the forward pass. The outputs after the first `visible` ones are saved."""
        graph, traced = module.graph, _torch.aot_metadata()
        inputs = graph.find_nodes(op="placeholder")
        # AOTAutograd merges inputs that overlap and are written to, and adds some of its own.
        self._is_supported = len(inputs) == len(traced.input_info) == len(self._names)
        self.written, aliased = _torch.written_and_aliased_inputs(traced)
        self._is_supported &= self._cast_from.keys().isdisjoint(self.written | aliased)
        self._direct = [k for k in self.parameters if k not in self.written | aliased]
        self._dtensors = len({*self._direct} - {*self._plain})
        self._others += sorted({*self.parameters} - {*self._direct})
        self._primals = [
            Primal(name, example(x), k in self._stored, self._packed.get(k))
            for k, (name, x) in enumerate(zip(self._names, inputs))
        ]
        self._has_backward, first = visible is not None, traced.num_mutated_inp_runtime_indices
        interior = {first + k for k in self._interior} if self._has_backward else set()

        def build(graph: fx.Graph, pending: Container[int] = ()) -> Forward:
            options = interior, pending, self._names, self._cuda_graphs
            return Forward(module, graph, visible, *options)

        self._forward: Forward | VariantForward = (
            VariantForward(self._variants, module, build) if self._variants else build(graph)
        )
        return self._forward

    def backward(self, module: fx.GraphModule) -> Callable[[list[Any]], Any]:
        def build(graph: fx.Graph) -> Callable[[list[Any]], Any]:
            made = BackwardPass(module, self._primals, graph=graph, cuda_graphs=self._cuda_graphs)
            return functools.partial(_run_backward, made)

        return self._variants.backward(module, build) if self._variants else build(module.graph)

    def callable(self, compiled: Function, op_by_op: Function) -> Function:
        """Wraps AOTAutograd's function. `op_by_op` serves the calls that it would get wrong."""
        if not self._is_supported:
            return op_by_op
        optimizers.watch_steps()

        def run(*given: Any) -> Sequence[Any]:
            with DisableTorchFunctionSubclass():
                arguments = [*given]
                for k in self._others:
                    if type(given[k]) is not Tensor:
                        arguments[k] = stand_ins.operand(given[k])
                if not (self.written and self._writes_to_an_alias(arguments)):
                    return self._run(compiled, arguments)
            return op_by_op(*given)

        return run

    def _writes_to_an_alias(self, arguments: Sequence[Any]) -> bool:
        """Returns whether a write would reach another input, or a view of a sharded value."""
        given = map(arguments.__getitem__, self._others + self._direct[self._dtensors :])
        plain = [x for x in given if type(x) is not DTensor]
        if {*map(type, plain)} <= {Tensor, nn.Parameter} and are_apart(plain):
            return False
        if any(isinstance(x := arguments[k], StandIn) and x.alias.views for k in self.written):
            return True
        owners = [_identity(x) for x in arguments]
        if any(
            isinstance(arguments[k], StandIn) and owners.count(owners[k]) > 1 for k in self.written
        ):
            return True
        # Shards are left out, since an empty one overlaps nothing and all ranks must decide alike.
        held = [x.alias.storage.held if isinstance(x, StandIn) else x for x in arguments]
        return bool(
            overlapping([None if isinstance(x, DTensor) else x for x in held], self.written)
        )

    def _run(self, compiled: Function, arguments: list[Any]) -> Sequence[Any]:
        record = self._begin(arguments)
        self._forward.launch(record)  # AOTAutograd's own work can then overlap the kernels.
        record.owners = dict(zip(self._direct, map(arguments.__getitem__, self._direct)))
        STARTING.record = record
        first = _torch.next_sequence_nr()
        try:
            outputs = compiled(*arguments)
        finally:
            del STARTING.record
        if self._has_backward:
            ends = (*outputs, *(arguments[k] for k in self.written))
            if (node := tangents.node_behind(ends, first)) is not None:
                node.set_materialize_grads(False)
                node.distfuse_pass = record
                node.register_prehook(functools.partial(_before_backward, record))
        return outputs

    def _begin(self, arguments: list[Any]) -> Pass:
        """Unwraps the arguments, and puts the parameters themselves among them for autograd."""
        call = current()
        parameters = [*map(arguments.__getitem__, self._direct[: self._dtensors])]
        if parameters and not {*map(type, parameters)} <= {DTensor}:
            parameters = [
                x.alias.storage.owner if isinstance(x, StandIn) else x for x in parameters
            ]
            _assign(arguments, self._direct, parameters)
        values, shardings, watched = [*arguments], {}, dict[int, tuple[Tensor, Any]]()
        _assign(values, self._direct, _torch.local_tensors(parameters))
        for k in self._others:
            if type(x := arguments[k]) is not Tensor and isinstance(x, StandIn):
                storage = x.alias.storage
                if k in self.written:
                    storage.before_write()
                values[k] = storage.value if k in self.written else stand_ins.value_of(x)
                shardings[k] = getattr(values[k], "sharding", None)
                if storage.owner is not None:
                    watched[k] = storage.owner, values[k]
                storage.is_saved |= self._has_backward
            else:
                watched[k] = x, x
                values[k] = (
                    call.sharded(x, self._forward.device) if call and k not in self.written else x
                )
        sync = (call and call.sync) or GradientSync()
        hooks = (call.on_backward, call.log) if call else (lambda: None, Log())
        weights = self._weights(parameters, values)
        return Pass(sync, sync.deferring, *hooks, values, weights, watched, shardings)

    def _weights(self, parameters: Sequence[DTensor], given: Sequence[Any]) -> Weights | None:
        """Describes the parameters. A script may give one another sharding between calls."""
        (known, weights), specs = self._known, [*_torch.dtensor_specs(parameters)]
        plain = self._direct[len(specs) :]
        if plain and (call := current()):  # They are replicated on the running model's mesh.
            specs.append(call.mesh)
        if specs != known:
            values = zip(self._direct, map(from_dtensor, parameters))
            weights = Weights({k: (x.sharding, x.shape) for k, x in values})
            for k in plain:
                weights.layouts[k] = specs[-1].sharding(*[None] * given[k].ndim), (*given[k].shape,)
            self._known = specs, weights
        return weights


def _identity(x: Any) -> int:
    """Returns a number that two inputs share if they have the same sharded elements."""
    if not isinstance(x, StandIn):
        return id(x)
    storage = x.alias.storage
    return id(storage if storage.owner is None else storage.owner)


def _assign(values: list[Any], positions: Iterable[int], new: Iterable[Any]) -> None:
    """Does `values[k] = x` for each pair, several times as quickly as a loop."""
    deque(map(values.__setitem__, positions, new), 0)


def _before_backward(record: Pass, gradients: Any) -> tuple[Any, ...]:
    """Runs before AOTAutograd's node, and so before autograd's own checks, which have no names."""
    stand_ins.refuse_second_derivatives()
    record.on_backward()
    versions.check(record.versions)
    return (*map(stand_ins.plain_gradient, gradients),)


def _run_backward(backward: BackwardPass, arguments: list[Any]) -> list[Any]:
    record: Pass = _torch.current_autograd_node().distfuse_pass
    with DisableTorchFunctionSubclass():
        for k, wrapper in zip(backward.saved, record.wrappers, strict=True):
            arguments[k] = with_local(wrapper, arguments[k])
        for k in backward.tangents.values():
            if isinstance(x := arguments[k], StandIn):
                arguments[k] = stand_ins.value_of(x)
            elif x is not None:
                arguments[k] = x.resolve_conj().resolve_neg()
        x = None  # The program frees a tangent only if it holds the last reference.
        sync = record.sync
        state = sync.begin_backward(record.owners, deferring=record.is_deferring or sync.deferring)
        layouts = record.weights.layouts if record.weights else {}
        shardings = tuple(
            layouts[k][0] if k in layouts else record.shardings.get(k)
            for k in range(backward.count)
        )
        found, program = backward(arguments, shardings, sync.dtype, state)
        record.log.add("backward:", program)
        gradients: list[Any] = [None] * backward.count
        for k, gradient in found.items():
            if k in state.deferred:
                sync.defer(record.owners[k], gradient)
            elif k in record.owners:
                gradients[k] = gradient_for(record.owners[k], gradient.local)
            else:
                gradients[k] = stand_ins.of(eager.result(gradient, (*range(len(gradient.shape)),)))
        return gradients
