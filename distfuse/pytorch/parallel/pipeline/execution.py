"""Runs one call of a pipelined graph on this rank, by following its mesh's schedule.

Each stage's pass on a microbatch has an autograd graph of its own, from the values that it has
received to those that it sends. A rank sends its shards to its peer, the rank at the same position
in the other mesh. A stage sums its gradients over its ranks once, in its last backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse.ir.errors import ArgumentError, DefinitionError
from distfuse.pytorch.autograd.accumulation import GradientSync, gradient_for
from distfuse.pytorch.fx.fx_meta import order_of
from distfuse.pytorch.parallel.fitting import fitted
from distfuse.pytorch.parallel.pipeline import schedule
from distfuse.pytorch.parallel.pipeline.batches import Microbatches
from distfuse.pytorch.parallel.pipeline.graph import PipelineGraph
from distfuse.pytorch.parallel.pipeline.place import Place
from distfuse.pytorch.parallel.pipeline.program import Program
from distfuse.pytorch.parallel.pipeline.results import Unsent
from distfuse.pytorch.parallel.pipeline.schedule import Action, Exchange, Message
from distfuse.pytorch.parallel.pipeline.sizes import evaluate, size_of, value_of
from distfuse.pytorch.parallel.pipeline.stages import moved
from distfuse.pytorch.parallel.pipeline.tied_weights import TiedWeights, gradient_of, parameter_of
from distfuse.pytorch.stand_ins import eager
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.call import ModelCall, running
from distfuse.pytorch.stand_ins.tensor import StandIn
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.groups import Work
from distfuse.runtime.jit import rng
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, own_shape


@dataclass
class _Pass:
    """What a stage's forward pass leaves for its backward pass."""

    received: dict[fx.Node, Tensor]  # this rank's shards, which get the gradients
    sent: dict[fx.Node, Tensor]
    results: dict[fx.Node, Tensor]


class Execution:
    """`sync_of` gives each stage's own `GradientSync`, so that each finishes its sums alone."""

    def __init__(
        self,
        graph: PipelineGraph,
        place: Place,
        call: ModelCall,
        arguments: Sequence[Any],
        count: int,
        sync_of: Callable[[int], GradientSync],
    ) -> None:
        self._graph, self._call, self._sync_of = graph, call, sync_of
        self._place, self._split = place, graph.split
        self._given = dict(zip(graph.flow.inputs, arguments))
        self._is_deferring: bool = call.sync.deferring
        tensors = (x for x in arguments if isinstance(x, Tensor))
        self._device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        self._tied = TiedWeights(graph, place, self._given, self._device)
        # The plain tensors that need a gradient. The stages get copies, whose gradients are summed.
        self.differentiated: dict[fx.Node, Tensor] = {}
        self._values = {x: self._prepared(x, y) for x, y in self._given.items()}
        lengths = {self._given[x].shape[0] for x in graph.batched} or {1}
        if len(lengths) > 1:
            named = (f"{graph.names[x]} has {self._given[x].shape[0]}" for x in graph.batched)
            raise ArgumentError(f"The batch's tensors differ in length: {', '.join(named)}.")
        (self._length,) = lengths
        rows = self._place.own.sharding(call.batch.get(self._length))
        self._batches = Microbatches(
            self._length, rows, count, map(self._values.get, graph.batched)
        )
        found = graph.sources.values()
        self._sizes = [arguments[k] if d is None else arguments[k].shape[d] for k, d in found]
        links, microbatches = (*self._split.links,), len(self._batches.lengths)
        self._steps = schedule.programs(self._split.owners, links, microbatches).get(
            self._place.index, []
        )
        call.log.add(graph.describe(place.index, self._batches.lengths))
        self._passes: dict[tuple[int, int], _Pass] = {}
        self._messages: dict[Message, list[Tensor]] = {}
        self._in_flight = deque[tuple[Exchange, Work, object]]()
        self._reached: set[fx.Node] = set()
        self._seeds: Callable[[int], Mapping[fx.Node, Any]] = lambda microbatch: {}
        self._results: dict[fx.Node, Any] = {}

    def forward_backward(self, scale: Tensor | float) -> list[Any]:
        """Runs the whole schedule, with `scale` as the loss's gradient. Returns the outputs."""
        loss, like = self._graph.loss, value_of(self._graph.loss)  # type: ignore[arg-type]
        assert loss is not None
        self._reached = self._graph.reached_from((loss,))
        one = torch.ones(like.shape, dtype=like.dtype, device=like.device)
        seed = functools.cache(lambda length: one * (scale * (length / self._length)))
        self._seeds = lambda microbatch: {loss: seed(self._batches.lengths[microbatch])}
        with self._forward_passes():
            self._follow(self._steps)
        outputs, gradients = self._outputs(), self._finish_gradients()
        if reached := {self.differentiated[x]: y for x, y in gradients.items() if y is not None}:
            with _on_this_thread():
                torch.autograd.backward([*reached], [*reached.values()])
        return outputs

    def forward(self) -> list[Any]:
        with self._forward_passes():
            self._follow(x for x in self._steps if not _is_backward(x))
        return self._outputs()

    def backward(self, tangents: Mapping[fx.Node, Tensor]) -> list[Tensor | None]:
        """Returns the gradients of the `differentiated` tensors, and adds to the weights'."""
        self._reached = self._graph.reached_from((*tangents,))
        self._is_deferring = self._is_deferring or self._call.sync.deferring
        seeds = {}
        for x, tangent in tangents.items():
            value = stand_ins.value_of(tangent) if isinstance(tangent, StandIn) else tangent
            seeds[x] = _stand_in(self._place.on_own_mesh(value, "A result's gradient"))
        self._seeds = lambda microbatch: seeds
        self._follow(filter(_is_backward, self._steps))
        return [*self._finish_gradients().values()]

    # The arguments

    def weights(self) -> list[Tensor]:
        return [parameter_of(self._given[x]) for x in self._graph.holders]

    def _prepared(self, node: fx.Node, x: Any) -> Any:
        """Returns a weight as it is, and any other tensor as a plain one or a shard."""
        graph, place = self._graph, self._place
        if not isinstance(x, Tensor):
            return x
        if node in graph.holders:
            if node in self._split.writers and graph.readers[node] != {graph.holders[node]}:
                raise DefinitionError(f"A stage writes to {graph.names[node]}, which it lacks.")
            return x
        x = stand_ins.operand(x)
        if node in self._split.writers and (isinstance(x, StandIn) or x.requires_grad):
            raise DefinitionError(
                f"A pipelined model cannot write to {graph.names[node]}, which is sharded or "
                "requires a gradient. Write to a clone of it."
            )
        if x.requires_grad and torch.is_grad_enabled():
            self.differentiated[node] = stand_ins.whole(x) if isinstance(x, StandIn) else x
            return self.differentiated[node].detach().requires_grad_()
        if not isinstance(x, StandIn):
            return x
        storage, views = x.alias
        unsent = storage.compute
        if isinstance(unsent, Unsent) and not views and graph.readers[node] <= {unsent.owner}:
            return unsent.value  # such as a layer's keys, for the next token
        return place.on_own_mesh(stand_ins.value_of(x), graph.names[node])

    def _check_hooks(self) -> None:
        """A hook that clamps a gradient, or takes an optimiser's step, needs all of it at once."""
        graph, is_cut = self._graph, len(self._batches.lengths) > 1
        for x in graph.holders if torch.is_grad_enabled() else ():
            if any(_torch.gradient_hooks(parameter_of(self._given[x]))) and (
                is_cut or sum(x in stage.inputs for stage in self._split.stages) > 1
            ):
                raise DefinitionError(
                    f"{graph.names[x]} has a gradient hook, which would see each microbatch's or "
                    "stage's part of the gradient apart. Do its work after the backward pass."
                )

    # The passes

    @contextlib.contextmanager
    def _forward_passes(self) -> Iterator[None]:
        graph, place = self._graph, self._place
        self._check_hooks()
        self._values.update(self._tied.borrow(self._call))
        if prologue := graph.prologues.get(place.index):
            inputs = {x: self._values[x] for x in prologue.piece.inputs}
            made = self._run(prologue, inputs, self._length, GradientSync())
            self._values.update(zip(prologue.piece.results, made))
        is_random = bool(graph.flow.random) and len(place.meshes) > 1
        with _drawing_apart(self._device, place.index) if is_random else contextlib.nullcontext():
            yield
        for x, stage in self._split.writers.items():
            if x not in graph.holders and len(place.meshes) > 1:  # Every rank has the buffers.
                written, root = self._given[x], place.peers[self._split.owners[stage]]
                data = written.detach().contiguous()
                place.group(data.device).broadcast(data, root, graph.names[x]).wait()
                written.data.copy_(data)

    def _follow(self, steps: Iterable[Action | Exchange]) -> None:
        for step in steps:
            if isinstance(step, Exchange):
                self._start(step)
                continue
            try:
                (self._backward if step.is_backward else self._forward)(step.stage, step.microbatch)
            except Exception:
                if len(self._place.meshes) == 1:
                    raise
                # If the program caught it, the other stages would wait for this one for ever.
                communicator = Communicator.instance()
                communicator.transport.fail(
                    f"rank {communicator.rank()} raised an error in stage {step.stage}, on "
                    f"microbatch {step.microbatch}, for which the other stages wait.\n"
                    + traceback.format_exc().rstrip()
                )
        while self._in_flight:
            self._in_flight.popleft()[1].wait()

    def _forward(self, stage: int, microbatch: int) -> None:
        graph, piece = self._graph, self._split.stages[stage]
        length = self._batches.lengths[microbatch]
        received: dict[fx.Node, Tensor] = {}
        for message in self._messages_of(stage, microbatch, is_backward=False, is_sent=False):
            received.update(zip(self._carried(message), self._take(message)))
        inputs: dict[fx.Node, Any] = {}
        for x in piece.inputs:
            if x in received:
                received[x] = received[x].detach().requires_grad_(value_of(x).requires_grad)
                shard = DistributedTensor(received[x], graph.shardings[x], self._shape(x, length))
                inputs[x] = stand_ins.linked(shard, "a stage's input", is_argument=True)
            elif x in graph.batched:
                inputs[x] = self._batches.part(self._values[x], microbatch)
            else:
                inputs[x] = self._values[x]
        made = self._run(graph.programs[stage], inputs, length, self._sync_of(stage))
        sent = dict(zip(piece.sent, made))
        results = dict(zip(piece.results, made[len(piece.sent) :]))
        if torch.is_grad_enabled():
            self._passes[stage, microbatch] = _Pass(received, sent, results)
        with torch.no_grad():
            for message in self._messages_of(stage, microbatch, is_backward=False, is_sent=True):
                self._messages[message] = [
                    stand_ins.resharded(sent[x], graph.shardings[x]) for x in self._carried(message)
                ]
            for x, y in results.items():
                value = stand_ins.value_of(y) if isinstance(y, StandIn) else y.detach()
                if len(self._batches.lengths) > 1:  # It is the loss.
                    value = y.to(torch.promote_types(y.dtype, torch.float32))
                    value = self._results.get(x, 0) + value * (length / self._length)
                self._results[x] = value

    def _run(
        self, program: Program, inputs: Mapping[fx.Node, Any], length: int, sync: GradientSync
    ) -> Sequence[Any]:
        """Runs a program in a call of its own, on this rank's mesh."""
        own, arguments = self._place.own, dict[int, Any]()
        for x, y in inputs.items():
            _, name, sharding = self._call.arguments.get(id(self._given.get(x)), (None, "", None))
            if sharding and type(y) is Tensor:
                is_one = tuple(n == 1 for n in y.shape)
                arguments[id(y)] = y, name, fitted(moved(sharding, own), is_one)
        hooks: Any = {"on_backward": _nothing, "on_python": _nothing}
        call = replace(self._call, mesh=own, sync=sync, arguments=arguments, **hooks)
        with running(call), sync.deferred(False):
            sizes = [length, self._length, *self._sizes]
            return program(call, self._graph.symbols, sizes, [*map(_stand_in, inputs.values())])

    def _backward(self, stage: int, microbatch: int) -> None:
        graph, length = self._graph, self._batches.lengths[microbatch]
        done, gradients = self._passes.pop((stage, microbatch)), dict[fx.Node, Tensor]()
        for message in self._messages_of(stage, microbatch, is_backward=True, is_sent=False):
            for x, y in zip(self._carried(message), self._take(message)):
                gradients[x] = gradients[x] + y if x in gradients else y
        roots = [(y, self._seeds(microbatch).get(x)) for x, y in done.results.items()]
        for x in [*gradients]:
            shard = DistributedTensor(gradients.pop(x), graph.shardings[x], self._shape(x, length))
            roots.append((done.sent[x], stand_ins.of(eager.result(shard, order_of(done.sent[x])))))
        roots = [(x, y) for x, y in roots if y is not None and x.requires_grad]
        is_last = microbatch == len(self._batches.lengths) - 1
        with self._sync_of(stage).deferred(self._is_deferring or not is_last), _on_this_thread():
            if roots:
                torch.autograd.backward(*zip(*roots))
        for message in self._messages_of(stage, microbatch, is_backward=True, is_sent=True):
            shards = map(done.received.__getitem__, self._carried(message))
            self._messages[message] = [gradient_of(x).contiguous() for x in shards]

    # Between stages

    def _messages_of(
        self, stage: int, microbatch: int, *, is_backward: bool, is_sent: bool
    ) -> Iterator[Message]:
        messages = (Message(link, microbatch, is_backward) for link in self._split.links)
        return (x for x in messages if (x.sender if is_sent else x.receiver) == stage)

    def _carried(self, message: Message) -> list[fx.Node]:
        values = self._split.links[message.link]
        return [x for x in values if x in self._reached] if message.is_backward else values

    def _evaluate(self, size: Any, length: int) -> Any:
        sizes = zip(self._graph.symbols, (length, self._length, *self._sizes))
        return evaluate(size, {symbol: n for alike, n in sizes for symbol in alike})

    def _shape(self, x: fx.Node, length: int) -> tuple[int, ...]:
        return self._evaluate(value_of(x).shape, length)  # type: ignore[no-any-return]

    def _start(self, exchange: Exchange) -> None:
        def peer(stage: int) -> int:
            return self._place.peers[self._split.owners[stage]]

        def buffer(x: fx.Node, microbatch: int) -> Tensor:
            shape, like = self._shape(x, self._batches.lengths[microbatch]), value_of(x)
            own = own_shape(shape, self._graph.shardings[x])
            return torch.empty(own, dtype=like.dtype, device=like.device)

        sends = [(x, peer(y.receiver)) for y in exchange.sends for x in self._messages.pop(y)]
        for message in exchange.receives:
            self._messages[message] = [
                buffer(x, message.microbatch) for x in self._carried(message)
            ]
        receives = [(x, peer(y.sender)) for y in exchange.receives for x in self._messages[y]]
        what = "the activations or gradients between two stages"
        work = self._place.transfer(self._device, sends, receives, what)
        self._in_flight.append((exchange, work, sends))

    def _take(self, message: Message) -> list[Tensor]:
        """Waits for it, and for the transfers before it, whose tensors are then freed."""
        while any(message in exchange.receives for exchange, _, _ in self._in_flight):
            self._in_flight.popleft()[1].wait()
        return self._messages.pop(message)

    # The results

    def _outputs(self) -> list[Any]:
        made: dict[fx.Node, Any] = {}
        for stage, owner in zip(self._split.stages, self._split.owners):
            for x in stage.results:
                like, value = value_of(x), self._results.pop(x, None)
                value = value.to(like.dtype) if isinstance(value, Tensor) else value
                like = torch.empty((), dtype=like.dtype, device=like.device)
                like = like.expand(self._shape(x, self._length))
                made[x] = Unsent(self._place, owner, value, like).shared()
        return [
            made[x] if x in made else self._evaluate(size_of(x), self._length)
            for x in self._graph.outputs
        ]

    def _finish_gradients(self) -> dict[fx.Node, Tensor | None]:
        """Completes the weights' gradients, and returns those of the `differentiated` tensors."""
        place, copies = self._place, self._tied.copies(self._reached)
        for stage in range(len(self._split.stages)):
            self._sync_of(stage).sum_waiting(copies if self._is_deferring else None)
        returned = self._tied.return_gradients(self._reached)
        with _on_this_thread():
            for parameter, gradient in returned:
                torch.autograd.backward(parameter, gradient)
        # All ranks must find gradients on the same parameters, or their clipping would differ.
        for x in filter(self._reached.__contains__, self._graph.holders):
            if (parameter := parameter_of(self._given[x])).grad is None:
                local = torch.zeros_like(_torch.local_tensor(parameter))
                parameter.grad = gradient_for(parameter, local)
        gradients: dict[fx.Node, Tensor | None] = dict.fromkeys(self.differentiated)
        for x in filter(self._reached.__contains__, gradients):
            gradients[x] = total = gradient_of(self._values[x]).contiguous()
            place.group(total.device).all_reduce(total, "sum", self._graph.names[x]).wait()
        return gradients


def _is_backward(step: Action | Exchange) -> bool:
    """With one microbatch, all messages of an exchange go the same way."""
    return (step if isinstance(step, Action) else [*step.sends, *step.receives][0]).is_backward


def _stand_in(x: Any) -> Any:
    is_shard = isinstance(x, DistributedTensor)
    return stand_ins.of(eager.result(x, (*range(len(x.shape)),))) if is_shard else x


def _nothing() -> None:
    pass


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    """A GPU's backward pass would run on autograd's thread, inside this thread's sharded call."""
    with torch.autograd.set_multithreading_enabled(False), _torch.DisableAutocast():
        yield


@contextlib.contextmanager
def _drawing_apart(device: torch.device, mesh: int) -> Iterator[None]:
    """Gives each mesh random numbers of its own, and keeps all ranks' generators in step.

    Otherwise the stages would drop the same elements, and a script's next batch would differ.
    """
    seed, generator = hash((*rng.draw(device, 1), mesh)), rng.default(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
