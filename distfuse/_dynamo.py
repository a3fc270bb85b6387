"""Our changes to how Dynamo captures, all through its private names.

Like `_torch.py`, this is where a new release of PyTorch is checked. Dynamo takes seconds to import,
so each function imports what it needs.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any
from unittest import mock

import torch

TENSOR_TRACING_LOG = "torch._dynamo.variables.tensor"


@contextlib.contextmanager
def marked_dynamic(x: torch.Tensor, axes: set[int]) -> Iterator[None]:
    """Does what `maybe_mark_dynamic` does to axes, but only inside the context.

    An axis that has been marked as static stays so.
    """
    before = vars(x)
    axes = axes - before.get("_dynamo_static_indices", set())
    x.__dict__ = before | {"_dynamo_weak_dynamic_indices": axes}
    try:
        yield
    finally:
        x.__dict__ = before


def mark_static(x: torch.Tensor, axis: int) -> None:
    torch._dynamo.mark_static(x, axis)


def dynamo_config_patcher(settings: dict[str, Any]) -> Callable[[], Callable[[], None]]:
    """A function that applies the settings, and returns one that undoes that."""
    from torch._dynamo import config

    return config._make_closure_patcher(**settings)  # type: ignore[no-any-return]


def around_captures(context: Callable[[], Any]) -> None:
    """Has Dynamo trace, compile and guard each frame inside `context()`, from now on."""
    from torch._dynamo import convert_frame

    compile_frame = convert_frame._compile

    @functools.wraps(compile_frame)
    def in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return compile_frame(*args, **kwargs)

    convert_frame._compile = in_context


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces a function by `wrap(function)` for a while, if this release has the function."""
    if function := vars(owner).get(name):
        setattr(owner, name, wrap(function))
    try:
        yield
    finally:
        if function:
            setattr(owner, name, function)


@contextlib.contextmanager
def dynamo_settings_read_once(names: Sequence[str]) -> Iterator[None]:
    """Makes plain attributes of these settings. Otherwise each read runs three Python calls."""
    from torch._dynamo import config

    values = {x: getattr(config, x) for x in names if hasattr(config, x) and x not in vars(config)}
    vars(config).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(config)[name]


def stack_traces_formatted_once() -> Any:
    """A context in which the nodes that Dynamo makes at one place in the code share their trace."""
    from torch._dynamo.output_graph import SubgraphTracer

    first: dict[tuple[Any, ...], torch.fx.Node] = {}

    def places(frame: Any) -> Iterator[Any]:
        while frame:
            code, columns = frame.f_code, frame.current_instruction.positions
            yield code.co_filename, code.co_name, frame.lineno, columns
            frame = getattr(frame, "parent", None)

    def wrap(annotate: Callable[..., None]) -> Callable[..., None]:
        def and_share(tracer: Any, frame: Any, node: torch.fx.Node) -> None:
            annotate(tracer, frame, node)
            is_due = node.op != "output" and not node.stack_trace  # Dynamo will format one next.
            if is_due and (text := first.setdefault((*places(frame),), node).stack_trace):
                node.stack_trace = text

        return and_share

    return _wrapped(SubgraphTracer, "_maybe_preserve_original_meta", wrap)


def guard_locations_formatted_once() -> Any:
    """A context in which the guards that come from one line of code share its description."""
    from torch._dynamo import guards

    texts: dict[tuple[Any, ...], str] = {}

    def wrap(describe: Callable[..., str]) -> Callable[..., str]:
        def once(frame: Any, **options: Any) -> str:
            if (key := (frame.filename, frame.lineno, frame.name, *options.items())) not in texts:
                texts[key] = describe(frame, **options)
            return texts[key]

        return once

    return _wrapped(guards, "format_frame", wrap)


def without_naming_aliased_arguments() -> Any:
    """A context in which Dynamo does not look for the arguments that have come to be one tensor.

    It does that only for its log, and gives up the capture if one of them is no longer passed.
    """
    from torch._dynamo import guards

    name = "recompilation_reason_for_no_tensor_aliasing_guard"
    return _wrapped(guards, name, lambda _: lambda *args: ["Two arguments are the same tensor"])


def without_needless_guards_on_hooks(has_gradients: Callable[[], bool]) -> Any:
    """A context in which a guard that a module has no hooks stands for one on their options.

    A call reads `_forward_hooks_with_kwargs` only for the entries of `_forward_hooks`, and the same
    goes for pre-hooks. Dynamo builds its guards in the order of their names' lengths.
    Backward hooks get no guard unless the graph `has_gradients`.
    """
    from torch._dynamo.guards import GuardBuilder

    guarded: set[str] = set()

    def wrap(guard_empty: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(guard_empty)
        def unless_implied(builder: Any, guard: Any) -> None:
            hooks = guard.name.removesuffix("_with_kwargs")
            if hooks.endswith(("._backward_hooks", "._backward_pre_hooks")) and not has_gradients():
                return
            if hooks == guard.name or hooks not in guarded:
                guarded.add(guard.name)
                guard_empty(builder, guard)

        return unless_implied

    return _wrapped(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", wrap)


def wrap_checkpointed_functions(wrap: Callable[[Any], Any]) -> None:
    """Has both kinds of `checkpoint` recompute with `wrap(function)`, from now on."""
    from torch.utils import checkpoint

    module: Any = checkpoint
    generator = module._checkpoint_without_reentrant_generator
    forward = module.CheckpointFunction.forward
    module._checkpoint_without_reentrant_generator = lambda fn, *args, **kwargs: generator(
        wrap(fn), *args, **kwargs
    )
    module.CheckpointFunction.forward = staticmethod(
        lambda ctx, fn, *args: forward(ctx, wrap(fn), *args)
    )


def prefer_oldest_captures() -> None:
    """Makes Dynamo try a function's graphs in the order of their capture, and not of their use."""
    frames: Any = torch._C._dynamo.eval_frame
    frames._set_lru_cache(False)


def noting_dynamic_sizes(noted: dict[Any, Any], earlier: Mapping[Any, Any]) -> Any:
    """A context in which a capture notes which sizes of each input it takes to be symbolic.

    For an input that is in an `earlier` capture's notes, it forgets the sizes seen since then.
    """
    from torch._dynamo import pgo

    def wrap(update: Callable[..., Any]) -> Callable[..., Any]:
        def and_note(tx: Any, name: str, entry: Any, **options: Any) -> Any:
            if (key := (tx.f_code, name)) in earlier:
                sizes = copy.copy(earlier[key])
                sizes |= entry
            else:
                sizes = update(tx, name, entry, **options)
            noted[key] = copy.copy(sizes)
            return sizes

        return and_note

    return _wrapped(pgo, "update_automatic_dynamic", wrap)


def have_same_symbols(noted: Mapping[Any, Any], other: Mapping[Any, Any]) -> bool:
    """Compares two captures' notes from `noting_dynamic_sizes`, on the tensors that both read."""

    def kinds(entry: Any) -> Any:
        return [*map(type, entry.size)] if isinstance(entry.size, tuple) else None

    return all(kinds(noted[key]) == kinds(other[key]) for key in noted.keys() & other.keys())


def guard_capture(holds: Callable[[], bool], text: str) -> None:
    """Has the frame that is being captured serve a call only while `holds()`."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def build(builder: Any, guard: Any) -> None:
        _add_guard(builder.guard_manager, lambda variables: holds(), text)

    install_guard(GlobalStateSource().make_guard(build))


def _add_guard(manager: Any, holds: Callable[[Any], bool], text: str) -> None:
    # Newer releases take the user's stack too.
    stack = [None] * (manager.root.add_lambda_guard.__doc__.count("arg") > 2)
    manager.root.add_lambda_guard(holds, [text], *stack)


def never_capture(*functions: Callable[..., Any]) -> None:
    """Does what `torch.compiler.disable` does, at no cost to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def trace_checkpoints_as_in_eager(applies: Callable[[], bool], collector: str) -> None:
    """Whenever `applies`, a checkpoint is a graph break exactly if its writes outlast it.

    Dynamo itself would let writes to tensors pass, and refuse an attribute that is set and reset.
    The module named `collector` may add to its lists, since it does nothing in a recomputation.
    """
    from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

    kind: Any = CheckpointHigherOrderVariable
    call = kind.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if applies():
                stack.enter_context(_allowing_undone_assignments(tx))
                # What leaves a reentrant checkpoint by the side has no gradient in eager.
                if getattr(kwargs.get("use_reentrant"), "value", True) is False:
                    stack.enter_context(_allowing_new_lists_to_grow(tx, collector))
            return call(self, tx, args, kwargs)

    kind.call_function = call_function
    kind.supports_input_mutation = property(lambda self: not applies())


def _allowing_new_lists_to_grow(tx: Any, module: str) -> Any:
    """A context in which that module's code may write to the lists that the graph's Python made."""
    from torch._dynamo.side_effects import allow_externally_visible_side_effects_in_subtracer
    from torch._dynamo.variables import ListVariable

    graph, mutate = tx.output, tx.output.side_effects.mutation

    def mutation(item: Any) -> None:
        is_new_list = type(item) is ListVariable and item.source is None
        is_outermost = graph.current_tracer.parent is graph.root_tracer
        if is_new_list and is_outermost and graph.current_tx.f_globals.get("__name__") == module:
            with allow_externally_visible_side_effects_in_subtracer(tx):
                mutate(item)
        else:
            mutate(item)

    return mock.patch.object(graph.side_effects, "mutation", mutation)


@contextlib.contextmanager
def _allowing_undone_assignments(tx: Any) -> Iterator[None]:
    from torch._dynamo.variables import ConstantVariable, VariableTracker
    from torch._dynamo.variables.base import is_side_effect_safe

    effects = tx.output.side_effects
    store_attr, assigned = effects.store_attr, dict[tuple[Any, str], list[Any]]()

    def store(item: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if is_side_effect_safe(item.mutation_type) or name not in getattr(
            getattr(item, "value", None), "__dict__", ()
        ):
            store_attr(item, name, value, *args, **kwargs)
            return
        read = VariableTracker.build(tx, getattr).call_function
        old = read(tx, [item, ConstantVariable.create(name)], {})
        assigned.setdefault((item, name), [old]).append(value)
        with mock.patch.object(effects, "should_allow_side_effects_in_hop", lambda: True):
            store_attr(item, name, value, *args, **kwargs)

    with mock.patch.object(effects, "store_attr", store):
        yield
    for (item, _), (first, *_, last) in assigned.items():
        values = [x.as_python_constant() for x in (first, last) if x.is_python_constant()]
        if first.realize() is not last.realize() and not (
            len(values) == 2 and values[0] == values[1]
        ):
            _break_graph(
                f"A checkpointed function assigns to an attribute of {type(item.value).__name__}"
            )


def _break_graph(reason: str) -> None:
    from torch._dynamo.exc import unimplemented

    unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def source_of(placeholder: torch.fx.Node) -> Any:
    """Where in Python's frame Dynamo finds an input of its graph."""
    return placeholder.meta["grapharg"].source


def unwritten_value(node: torch.fx.Node) -> torch.Tensor | None:
    """The fake tensor of a node in Dynamo's graph, unless it has been written to in place."""
    x = node.meta.get("example_value")
    return x if isinstance(x, torch.Tensor) and not (x.is_inference() or x._version) else None


def replace_calls(backends: Sequence[str], name: str, replace: Callable[..., Any]) -> None:
    """Shows `replace` each call of this function or method of torch, for the backends so named.

    It returns the function and arguments that Dynamo records instead, or None.
    """
    from torch._dynamo.output_graph import OutputGraph

    create, function = OutputGraph.create_proxy, getattr(torch, name)

    def create_or_replace(graph: Any, *call: Any, **options: Any) -> Any:
        is_call = len(call) == 4 and (call[1] is function or call[:2] == ("call_method", name))
        if is_call and getattr(graph.compiler_fn, "__name__", None) in backends:
            with contextlib.suppress(TypeError):  # PyTorch has its own error for bad arguments.
                call = (
                    ("call_function", *new, {}) if (new := replace(*call[2], **call[3])) else call
                )
        return create(graph, *call, **options)

    setattr(OutputGraph, "create_proxy", create_or_replace)  # noqa: B010


def _override_tracing(kind: type, wrap: Callable[..., Any], backend: Callable[..., Any]) -> None:
    """Has Dynamo trace each `x` of this type, for `backend`, as any result of `wrap`."""
    from torch._dynamo.variables.builder import VariableBuilder

    def dispatch(builder: Any, x: Any) -> Any:
        is_ours = getattr(builder.tx.output.compiler_fn, "__name__", None) == backend.__name__
        if is_ours and (traced := wrap(builder, x)) is not None:
            return traced
        table = builder._type_dispatch()
        del table[kind]
        try:
            return builder._wrap(x)
        finally:
            table[kind] = dispatch

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[kind] = dispatch


def trace_as_plain_tensor(
    kind: type, plain: Callable[[Any], torch.Tensor], backend: Callable[..., Any]
) -> None:
    """Makes Dynamo, when it compiles for `backend`, trace `plain(x)` for each `x` of this type.

    It still guards on `x` itself, with its type, and passes `x` to the compiled graph.
    """
    from torch._dynamo.guards import GuardBuilder

    def wrap(builder: Any, x: Any) -> Any:
        builder.install_guards(GuardBuilder.TENSOR_MATCH)
        builder.install_guards = lambda *guards: None  # They would be on the plain tensor's type.
        # Dynamo refers to its examples weakly.
        vars(builder.tx.output).setdefault("plain_tensors", []).append(traced := plain(x))
        try:
            return builder.wrap_tensor(traced)
        finally:
            del builder.install_guards

    _override_tracing(kind, wrap, backend)


@contextlib.contextmanager
def tensors_traced_as(plain: Callable[[Any], torch.Tensor]) -> Iterator[None]:
    """A context in which Dynamo, on this thread, traces `plain(x)` for every tensor that it meets.

    Its guards would not hold, so the backend must end the capture by raising.
    """
    from torch._dynamo.variables.builder import VariableBuilder

    thread = threading.get_ident()

    def wrap(wrap_tensor: Callable[..., Any]) -> Callable[..., Any]:
        def replacing(builder: Any, x: Any) -> Any:
            return wrap_tensor(builder, plain(x) if threading.get_ident() == thread else x)

        return replacing

    # Dynamo's tables of types hold the method itself.
    tables = [*map(VariableBuilder._type_dispatch_impl, (False, True))]
    method = VariableBuilder.wrap_tensor
    places = [(table, kind) for table in tables for kind, x in table.items() if x is method]
    with _wrapped(VariableBuilder, "wrap_tensor", wrap):
        try:
            for table, kind in places:
                table[kind] = VariableBuilder.wrap_tensor
            yield
        finally:
            for table, kind in places:
                table[kind] = method


def trace_own_python_generators_as_objects(backend: Callable[..., Any]) -> None:
    """Makes a draw from a `random.Random`, other than the global one, a graph break."""

    def wrap(builder: Any, x: Any) -> Any:
        return None if x is random._inst else builder.wrap_user_defined(x)

    _override_tracing(random.Random, wrap, backend)


def log_once_while_tracing(backend: Callable[..., Any]) -> None:
    """Makes Dynamo call a logger's cached methods, such as `warning_once`, without a break."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    class Logger(LoggingLoggerVariable):
        def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
            method: Any = getattr(self.value, name, None)
            is_constant = all(x.is_python_constant() for x in args) and not kwargs
            if not (hasattr(method, "cache_info") and is_constant):
                return super().call_method(tx, name, args, kwargs)
            method(*(x.as_python_constant() for x in args))
            return ConstantVariable.create(None)

    def wrap(builder: Any, x: Any) -> Any:
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return Logger(x, source=builder.source)

    _override_tracing(logging.Logger, wrap, backend)


def replace_optimizer_steps(
    backend: Callable[..., Any],
    applies: Callable[[Callable[..., Any], torch.optim.Optimizer], bool],
    run: Callable[..., Any],
) -> None:
    """For `backend`, Dynamo calls `run(settings, step, *args)` in place of a step that `applies`.

    The settings are the keyword arguments of `torch.compile`.

    All optimisers share the code of the wrapper that calls their hooks, with the step in its
    closure. That code gets a cache entry that is made by hand. A function that calls the step comes
    to it too, since PyTorch's steps start with a graph break.
    """
    from torch._dynamo import config, convert_frame, guards, types, utils
    from torch._guards import CompileId

    wrapper = torch.optim.Optimizer.profile_hook_step(print).__code__
    converter: Any = convert_frame.CatchErrorsWrapper
    convert = converter.__call__

    def holds(variables: Any) -> bool:
        return applies(variables["func"], variables["args"][0])

    def convert_or_replace(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_code is not wrapper or config.disable:
            return convert(self, frame, *args, **kwargs)
        compiler = self
        while hasattr(compiler, "_torchdynamo_orig_backend"):
            compiler = compiler._torchdynamo_orig_backend
        if getattr(compiler, "compiler_fn", None) is not backend or not holds(frame.f_locals):
            return convert(self, frame, *args, **kwargs)
        manager: Any = guards.GuardManagerWrapper()
        _add_guard(manager, holds, "True")
        manager.global_scope, manager.closure_vars, manager.verbose_code_parts = {"G": {}}, {}, []
        manager.finalize()
        settings = {"backend": backend, "dynamic": compiler.dynamic, **compiler.kwargs}
        code = _calling(torch.compiler.disable(lambda *xs, **ys: run(settings, *xs, **ys)))
        utils.orig_code_map[code] = wrapper
        convert_frame.input_codes.add(wrapper)  # so that `torch.compiler.reset` drops the entry
        return types.wrap_guarded_code(
            types.GuardedCode(code, manager, CompileId(frame_id=0, frame_compile_id=0))
        )

    converter.__call__ = convert_or_replace


def _calling(function: Callable[..., Any], func: Any = None) -> CodeType:
    """Returns code with the wrapper's arguments and closure, which passes them to `function`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        constant: Any = ...  # The code runs with PyTorch's globals, so `function` goes here.
        return constant(func, *args, **kwargs)

    code = wrapper.__code__
    return code.replace(co_consts=tuple(function if x is ... else x for x in code.co_consts))
