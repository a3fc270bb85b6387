"""Adds `forward_backward` to a parallelised model, and sends its calls through its stages.

Without stages, only `forward_backward` with several microbatches takes this way.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx, nn

from distfuse import _dynamo, _torch
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.parallel import capture
from distfuse.pytorch.parallel.eager import wholes
from distfuse.pytorch.parallel.entries import ForwardBackward
from distfuse.pytorch.parallel.integrations import output_hooks
from distfuse.pytorch.parallel.pipeline.batches import of_one_length
from distfuse.pytorch.parallel.pipeline.execution import Execution
from distfuse.pytorch.parallel.pipeline.graph import PipelineGraph
from distfuse.pytorch.parallel.pipeline.hooks import skip_hooks_for_none
from distfuse.pytorch.parallel.pipeline.loss import MarkingLoss, checked, loss_in
from distfuse.pytorch.parallel.pipeline.place import Place
from distfuse.pytorch.parallel.pipeline.sizes import tensors_of
from distfuse.pytorch.parallel.runner import Annotations, Runner
from distfuse.pytorch.stand_ins.call import ModelCall, current
from distfuse.pytorch.stand_ins.tensor import ParameterStandIn, StandIn, refuse_second_derivatives
from distfuse.runtime.comm.communicator import Communicator

MESH_INDEX = "_distfuse_stage"  # a module's attribute, which outlasts a wrapper such as LoRA's

_TOO_MANY_CAPTURES = (
    f"With stages or microbatches, a model can be captured {capture.MAX_CAPTURES} times, and this "
    "one needs more. Each new value of a Python float that it reads costs a capture, so keep such "
    "a number in a tensor. Dynamo's warning above names what changed last."
)


@dataclass(frozen=True)
class _Step:
    scale: Tensor | float  # the gradient of the loss


class PipelineRunner(Runner):
    def __init__(
        self, model: nn.Module, annotations: Annotations, reduce_dtype: torch.dtype | None
    ) -> None:
        super().__init__(model, annotations, reduce_dtype)
        self._step: _Step | None = None  # of the running `forward_backward`
        self._pipelined: dict[tuple[int, bool, bool], Callable[..., Any]] = {}
        self._syncs = defaultdict(lambda: GradientSync(reduce_dtype), {0: self._sync})
        self._batch: dict[int, Tensor] = {}  # the running call's arguments to cut, by id

    @functools.cached_property
    def _place(self) -> Place:
        mesh = self.annotations.mesh
        return Place.of(mesh, self.annotations.stage_meshes or (mesh,))

    @property
    def is_pipelined(self) -> bool:
        return bool(self.annotations.stage_meshes) or self.annotations.microbatches > 1

    def _methods(self, module: nn.Module) -> dict[str, Any]:
        return super()._methods(module) | {"forward_backward": ForwardBackward(self, module)}

    def forward_backward(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        scale: Tensor | float,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Tensor:
        """Backpropagates `scale` from the loss of `function`, which calls the module."""
        if not torch.is_grad_enabled():
            raise DistfuseError("forward_backward needs gradients, which no_grad has turned off.")
        if not self.is_pipelined:
            loss = checked(loss_in(function(*args, **kwargs)))
            with _torch.DisableAutocast():
                loss.backward(torch.ones_like(loss) * scale)
            return loss.detach()
        before, self._step = self._step, _Step(scale)
        try:
            loss, problem = self.run(module, MarkingLoss(function), *args, **kwargs)
        finally:
            self._step = before
        return checked(problem) if loss is None else loss

    def _capturing(self, module: nn.Module) -> Callable[..., Any]:
        is_cut = self._step or self.annotations.stage_meshes
        return self._through_stages if is_cut else super()._capturing(module)

    def _through_stages(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        call, step = current(), self._step
        assert call is not None
        # Equal layers may be in different stages, so each module has its own captures.
        key = id(module), self._is_generating, bool(step)
        if key not in self._pipelined:
            self._pipelined[key] = capture.capturing(error_on_graph_break=True)
        self._batch = _batch_of(call) if step and self.annotations.microbatches > 1 else {}
        call.compile, call.on_python = self._compile, _refuse_python
        with contextlib.ExitStack() as stack:
            stack.callback(self._batch.clear)
            stack.callback(_settings()())
            for x in self._batch.values():
                stack.enter_context(_dynamo.marked_dynamic(x, {0}))
            try:
                return output_hooks.captured(self._pipelined[key], module, forward, args, kwargs)
            except _torch.DynamoError as error:
                if inner := getattr(error, "inner_exception", None):  # which `_compile` raised
                    raise inner from None
                if "recompile limit" in str(error):
                    raise DefinitionError(_TOO_MANY_CAPTURES) from error
                why = capture.why_not(error, "distfuse", "With stages or microbatches")
                raise DefinitionError(why) from error

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], names: Sequence[str]) -> Any:
        call, place = current(), self._place
        assert call is not None
        modules = (*self._model.modules(), *call.called.modules())
        of_modules = {id(x): vars(x)[MESH_INDEX] for x in modules if MESH_INDEX in vars(x)}
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        stored = {k: x.alias.storage.value for k, x in given.items() if _is_held(x)}
        meshes = {node: getattr(x, "mesh", None) for node, x in stored.items()}
        holders = {node: place.meshes.index(x) for node, x in meshes.items() if x in place.meshes}
        batched = [node for node, x in given.items() if id(x) in self._batch]
        graph = PipelineGraph(module, names, holders, batched, of_modules, place.own, call.batch)
        return functools.partial(_execute, graph), graph.written

    def execute(self, graph: PipelineGraph, call: ModelCall, arguments: Sequence[Any]) -> Any:
        count = self.annotations.microbatches
        execution = Execution(graph, self._place, call, arguments, count, self._syncs.__getitem__)
        if graph.loss:
            assert self._step is not None
            return execution.forward_backward(self._step.scale)
        outputs = execution.forward()
        tensors = (y for x in graph.outputs for y in tensors_of(x))
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return outputs
        anchor = torch.empty(0, requires_grad=True)
        state = graph, call, execution, outputs
        inputs = *execution.differentiated.values(), anchor, *execution.weights()
        return _Backward.apply(state, *inputs)  # type: ignore[no-untyped-call]


def pipeline_of(model: nn.Module) -> ForwardBackward | None:
    """Returns `forward_backward` of the model or of one inside it, if that cuts its calls."""
    found = (vars(module).get("forward_backward") for module in model.modules())
    step = next((x for x in found if isinstance(x, ForwardBackward)), None)
    return step if step and step.runner.is_pipelined else None


def _execute(graph: PipelineGraph, *arguments: Any) -> Any:
    """Dynamo keeps this, so it finds the runner through the call, and does not keep it alive."""
    call = current()
    assert call is not None and isinstance(call.model, PipelineRunner)
    with _torch.DisableTorchFunctionSubclass():
        return call.model.execute(graph, call, arguments)


def _is_held(x: Any) -> TypeGuard[StandIn]:
    """Whether it is a weight, or a constant that was made from one, as a pruning mask is."""
    if isinstance(x, ParameterStandIn):
        return True
    owner = x.alias.storage.owner if isinstance(x, StandIn) and x.is_link else None
    return owner is not None and wholes.is_staged(owner) and not owner.requires_grad


def _refuse_python() -> None:
    """The model's own code would run each stage on every rank, without its weights."""
    raise DefinitionError(
        "With stages or microbatches, Dynamo must capture the call, but it has not. It is off "
        "under TORCHDYNAMO_DISABLE, the stance force_eager, and modes such as FlopCounterMode."
    )


@functools.cache
def _settings() -> Callable[[], Callable[[], None]]:
    return _dynamo.dynamo_config_patcher({"suppress_errors": False, "specialize_float": True})


def _batch_of(call: ModelCall) -> dict[int, Tensor]:
    """The first argument that `inputs` names gives the batch's length, or else the first of all."""
    given = sorted(call.arguments.values(), key=lambda entry: entry[2] is None)
    return of_one_length(x for x, _, _ in given)


class _Backward(torch.autograd.Function):
    """Gives the results of a plain call their backward pass, which all ranks run together.

    As with a reentrant checkpoint, that adds to the weights' `.grad` by itself. They are inputs
    only so that a pass which asks for their gradients comes here, and is refused.
    """

    @staticmethod
    def forward(ctx: Any, state: Any, *inputs: Tensor) -> Any:
        ctx.graph, call, ctx.execution, outputs = state
        ctx.ranks, ctx.on_backward = call.mesh.sorted_ranks, call.on_backward
        ctx.set_materialize_grads(False)
        pairs = zip(ctx.graph.outputs, outputs)
        fixed = (y for x, y in pairs if any(not z.requires_grad for z in tensors_of(x)))
        ctx.mark_non_differentiable(*fixed)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        refuse_second_derivatives()
        if ctx.execution is None or not _torch.is_plain_backward():
            raise DistfuseError(
                "A pipelined call has one backward pass, which is backward() without `inputs`. "
                "It cannot be repeated, or be taken by autograd.grad."
            )
        execution, ctx.execution = ctx.execution, None
        given = {x: y for x, y in zip(ctx.graph.outputs, tangents) if y is not None}
        with Communicator.instance().sharded_call(ctx.ranks), _torch.DisableTorchFunctionSubclass():
            ctx.on_backward()
            gradients = None, *execution.backward(given)
        for weight in execution.weights():  # Their hooks have run already.
            skip_hooks_for_none(weight)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
