"""Captures a parallelised model with Dynamo, which follows the Python and leaves us the tensors.

Dynamo guards what the model reads, replays what it writes, and makes sizes symbolic once they
change. It takes DTensors and stand-ins for plain tensors of the global shapes, so all ranks capture
the same graphs. Each goes through backend.py, as under `torch.compile`, to a `ShardedGraph`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import re
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from distfuse import _dynamo, _torch
from distfuse._torch import DisableTorchFunctionSubclass
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.autograd.optimizers import replaced_name
from distfuse.pytorch.autograd.sharded_graph import ShardedGraph
from distfuse.pytorch.backend import Function, compile_graph, in_eager
from distfuse.pytorch.fx.fx_meta import graphs_in, is_native
from distfuse.pytorch.parallel import activations, capture_time, checkpoints, recomputation
from distfuse.pytorch.parallel.integrations import output_hooks
from distfuse.pytorch.parallel.replicas import coins
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from distfuse.pytorch.parallel.replicas.replica_check import note_equal
from distfuse.pytorch.stand_ins.call import ModelCall, current
from distfuse.pytorch.stand_ins.metadata import without_data
from distfuse.pytorch.stand_ins.tensor import ParameterStandIn, StandIn
from distfuse.runtime.comm.communicator import Communicator

MAX_CAPTURES = 64  # of one function. Past that, its parts are captured or run one by one.

_SETTINGS = {
    # By default, Dynamo saves time by not guarding against these changes.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,  # The same check is quicker in C++.
    "record_runtime_overhead": False,  # Its profiler ranges slow each call, profiled or not.
    "allow_unspec_int_on_nn_module": True,  # A step counter must not cost a capture in each step.
    "allow_rnn": True,
    "use_numpy_random_stream": True,
    # A plan needs its sizes before it starts, so a size that depends on data is a graph break.
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "recompile_limit": MAX_CAPTURES,
    "accumulated_recompile_limit": 4 * MAX_CAPTURES,
    # What Dynamo cannot trace runs as Python, which gives eager's result or eager's error.
    "suppress_errors": True,
}
_STAND_INS = WeakIdKeyDictionary()  # by the plain tensor that Dynamo traces in its place
_MODEL_STATE = re.compile(r"\._(?:buffers|parameters)\['\w+'\]$")
_NUMBERS = itertools.count()
_IS_PLANNING = ContextVar("is_planning", default=False)

# Dynamo advises `capture_scalar_outputs` when a model reads a number, which does not apply here.
logging.getLogger(_dynamo.TENSOR_TRACING_LOG).addFilter(lambda record: not _is_ours())


@functools.cache
def _settings() -> Callable[[], Callable[[], None]]:
    allow(StandIn)
    allow(DTensor)
    _dynamo.log_once_while_tracing(parallelize)
    # Dynamo would replay the draws of such a generator from its state during the capture.
    _dynamo.trace_own_python_generators_as_objects(parallelize)
    # Eager PyTorch repeats a checkpoint's writes in the backward pass, and a graph would not.
    _dynamo.trace_checkpoints_as_in_eager(_is_ours, output_hooks.HOOKS_MODULE)
    _dynamo.wrap_checkpointed_functions(checkpoints.recomputed_in_its_call)
    _dynamo.around_captures(lambda: _around_capture() if _is_ours() else contextlib.nullcontext())
    return _dynamo.dynamo_config_patcher(_SETTINGS)


@contextlib.contextmanager
def _around_capture() -> Iterator[None]:
    with capture_time.shortened(), checkpoints.capturing():
        yield


def apply_settings() -> Callable[[], None]:
    """Sets Dynamo up for the functions from `capturing`. The result undoes that."""
    return _settings()()


@contextlib.contextmanager
def symbolic_from_the_start(arguments: Iterable[Tensor]) -> Iterator[None]:
    """Spares `generate` the first captures, whose batch and sequence sizes are constants."""
    with contextlib.ExitStack() as stack:
        for x in arguments:
            axes = {d for d in range(x.ndim if x.ndim <= 2 else 1) if x.shape[d] > 1}
            stack.enter_context(_dynamo.marked_dynamic(x, axes))
        yield


def capture_whole(
    backend: Function, module: nn.Module, forward: Any, args: Any, kwargs: Any
) -> None:
    """Captures one call for another backend, with constant sizes. A graph break is an error."""
    # Our changes to Dynamo apply to a backend of this name. Dynamo keeps it for ever, so it must
    # let go of the real one, which may hold the model's weights.
    held = [backend]
    named = functools.wraps(parallelize)(lambda graph, examples: held[0](graph, examples))
    with contextlib.ExitStack() as stack:
        stack.callback(held.clear)
        stack.callback(apply_settings())
        stack.callback(_dynamo.dynamo_config_patcher({"suppress_errors": False})())
        stack.callback(_IS_PLANNING.reset, _IS_PLANNING.set(True))
        function = capturing(named, dynamic=False, error_on_graph_break=True)
        output_hooks.captured(function, module, forward, args, kwargs)


def why_not(error: Exception, who: str, when: str) -> str:
    """Keeps of Dynamo's long message the cause, and the place in the model."""
    text = str(getattr(error, "inner_exception", error)).strip()
    frames = re.findall(r'File "(?:.*/)?([^"]*)", line (\d+)', str(error))
    start = f"{who} cannot capture the model" + (f" at {':'.join(frames[-1])}" if frames else "")
    if raised := re.search(r"(?:: got|raised exception) (\w*(?:Error|Exception)\b.*)", text):
        return f"{start}: it raises {raised[1]}"
    return (
        f"{start}: {text.splitlines()[0]}\n{when}, the call must be one graph: it cannot branch on "
        "a tensor's values, or have another graph break."
    )


def _is_ours() -> bool:
    return current() is not None or _IS_PLANNING.get()


def capturing(backend: Function | None = None, **options: Any) -> Callable[..., Any]:
    """Returns a function that calls a module, or only its `forward`, under Dynamo.

    Dynamo keeps its graphs with a function's code, and the sizes that have changed by the code's
    name. So each such function has its own code, and one model's captures never count for another.
    """
    code = _call.__code__.replace(co_name=f"parallelised_call_{next(_NUMBERS)}")
    scope = dict(globals())
    optimize = _torch.optimize(backend or parallelize, **options)
    function: Callable[..., Any] = optimize(FunctionType(code, scope))
    weakref.finalize(function, _drop_graphs, code, scope).atexit = False
    return function


def _drop_graphs(code: CodeType, scope: dict[str, Any]) -> None:
    """Dynamo keeps them among the function's globals, and never lets go of them by itself."""
    _torch.remove_from_cache(code)
    scope.update(dict.fromkeys(scope))  # Dynamo may still delete its names.


def _call(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    return _in_one_graph_or_not(module, forward, args, kwargs)


def _in_one_graph_or_not(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo inlines this if the call is one graph. Otherwise it runs, before any of the parts."""
    if not torch.compiler.is_dynamo_compiling():
        _expect_python()
    if forward is None:
        return _torch.call_with_hooks(module, *args, **kwargs)
    return forward(*args, **kwargs)


_torch.skip_code(_torch.call_with_hooks.__code__)
_torch.skip_code(_in_one_graph_or_not.__code__)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _expect_python() -> None:
    (call := _running()).expect_python()
    # Only a break that ends a graph is reported to the backend. One in a loop ends none.
    call.log.add("Python runs between this call's graphs. TORCH_LOGS=graph_breaks shows why.")


def _running() -> ModelCall:
    call = current()
    assert call, "the runner has opened a call"
    return call


@functools.cache
def allow(kind: type[Tensor]) -> None:
    """Lets Dynamo take this class of sharded tensors for plain ones."""

    def traced(x: Tensor) -> Tensor:
        _STAND_INS[made := without_data(x)] = x
        return made

    _dynamo.trace_as_plain_tensor(kind, traced, parallelize)


def _refuse_replaced(name: str, *arguments: Any) -> NoReturn:
    raise DistfuseError(
        f"This call reads {name} as it was before parallelize replaced it, so its gradient would "
        "be lost. Take the parameter from the model after parallelize."
    )


def parallelize(module: fx.GraphModule, examples: Sequence[Any]) -> Function:
    """The backend. Its name is what Dynamo's logs show."""
    nodes = module.graph.find_nodes(op="placeholder")
    inputs = [_STAND_INS.pop(x, x) if isinstance(x, Tensor) else x for x in examples]
    if stale := [*filter(None, map(replaced_name, inputs))]:
        return functools.partial(_refuse_replaced, stale[0])  # Dynamo would swallow an error now.
    inputs = (call := _running()).model.stand_ins(call.called, inputs)
    sources = [*map(_dynamo.source_of, nodes)]
    names, device = [*map(_name_of, inputs, sources)], Communicator.instance().device
    drawn = [k for k, x in enumerate(sources) if isinstance(x, _torch.RandomValueSource)]
    # Parameters and buffers have a check of their own.
    unchecked = [k for k, x in enumerate(sources) if not _MODEL_STATE.search(x.name)]
    plain = [k for k in unchecked if _is_plain(inputs[k]) and k not in drawn]
    added = [
        k
        for k, x in enumerate(inputs)
        if type(x) is nn.Parameter and is_native(x, device) and _MODEL_STATE.search(sources[k].name)
    ]
    written: Container[int] = range(len(inputs))
    capture_time.note(module.graph)
    activations.keep_aliases(module)
    recomputation.tag(module)
    if ending := _describe_break(module):
        coins.leave_to_pytorch(module)
    if call.compile:
        compiled, written = call.compile(module, inputs, names)
    elif why := _needs_python(module, inputs):
        compiled = op_by_op(module, why)
    else:
        with DisableTorchFunctionSubclass():
            is_whole = call.is_of_whole_model and not (call.has_breaks or ending)
            ranks = call.ranks_per_sample()
            graph = ShardedGraph(
                module,
                inputs,
                names,
                ranks,
                added,
                is_whole=is_whole,
                cuda_graphs=call.model.cuda_graphs,
            )
        compiled = compile_graph(module, examples, graph, op_by_op)
        written = graph.written

    read = [k for k in plain if k not in written]  # A buffer to be filled may hold anything.
    sizes = checkpoints.guard_symbols(call)

    def run(*arguments: Any) -> Any:
        (call := _running()).served.append(sizes)
        if drawn:  # Dynamo has just drawn these with Python's `random`.
            given = [*arguments]
            for k in drawn:
                given[k] = from_first_rank(given[k], call.mesh, "a random number of Python's")
            arguments = (*given,)
        outputs = compiled(*arguments)
        if Communicator.instance().size() > 1:
            call.check_plain({names[k]: arguments[k] for k in read})
            note_equal([*filter(_is_plain, outputs), *(arguments[k] for k in plain)])
        if ending:
            call.log.add(ending)
        return outputs

    return run


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, StandIn | DTensor)


def _needs_python(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """Returns why the graph cannot be compiled, if it cannot."""
    parts = graphs_in(module)
    if any(node.target is Tensor.set_ for part in parts for node in part.graph.nodes):
        return "it assigns to a tensor's .data"
    if any(isinstance(x, torch.Generator) for x in inputs):
        return "it draws from a generator of the model's own"
    if any(_is_plain(x) and _torch.has_own_dispatch(x) for x in inputs):
        return "it reads a tensor subclass"
    return None


def op_by_op(module: fx.GraphModule, why: str = "no plan can serve this call") -> Function:
    """Returns a function that runs the graph's operators one by one, each on the shards."""
    function = in_eager(module)

    def run(*arguments: Any) -> Any:
        call = _running()
        call.expect_python()
        call.log.add(f"A graph runs one operator at a time, since {why}.")
        had_gradients = torch.is_grad_enabled()
        try:
            return function(*call.model.stand_ins(call.called, arguments))
        except BaseException:  # In a graph, `no_grad` is two calls, and the second may not come.
            torch.set_grad_enabled(had_gradients)
            raise

    return run


def _name_of(x: Any, source: Any) -> str:
    """Returns the user's name for an input of a graph."""
    if isinstance(x, ParameterStandIn):
        return x.alias.storage.name
    if argument := _running().arguments.get(id(x)):
        return argument[1]
    name = re.sub(r"\._(?:modules|buffers|parameters)\['(\w+)'\]", r".\1", source.name)
    name = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", name).replace("forward.__self__", "module")
    return "a tensor from before a graph break" if "___stack" in name else name


def _describe_break(module: fx.GraphModule) -> str:
    reason: Any = module.compile_subgraph_reason
    if not reason.graph_break:
        return ""
    line = reason.user_stack[-1]
    cause = reason.reason.strip().partition("\n")[0]
    return f"graph break at {line.filename.rpartition('/')[2]}:{line.lineno}: {cause}"
