"""The private PyTorch names that distfuse uses, so that a new release is checked in one place.

Other modules import them from here. A name is resolved when it is first used, because some take
seconds to import (Dynamo, AOTAutograd) and others exist only in CUDA builds.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pkgutil
import types
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.utils import _pytree
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# These come with `import torch`, so they cost nothing and keep their types.
pytree = _pytree
disable_dynamo = _disable_dynamo  # It imports Dynamo only when the decorated function is called.

# By our name: the module, and the attribute in it.
_NAMES = {
    # Quicker than their public forms, on the path of every call.
    "current_cuda_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "is_stream_capturing": "torch._C:_cuda_isCurrentStreamCapturing",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "reinterpret_tensor": "torch._C:_dynamo.guards._reinterpret_tensor",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "assert_async": "torch:_assert_async",
    "scaled_mm": "torch:_scaled_mm",
    "grouped_mm": "torch:_grouped_mm",
    # torch.distributed.
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "AsyncCollectiveTensor": "torch.distributed._functional_collectives:AsyncCollectiveTensor",
    "resolve_process_group": "torch._C:_distributed_c10d._resolve_process_group",
    "work_from_future": "torch._C:_distributed_c10d._create_work_from_future",
    "no_redistribution": "torch.distributed.tensor._utils:ExplicitRedistributionContext",
    # Tensor subclasses and modules.
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "is_functorch_wrapper": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    "foreach_copy_": "torch:_foreach_copy_",
    "foreach_zero_": "torch:_foreach_zero_",
    # The autograd engine.
    "current_autograd_node": "torch._C:_current_autograd_node",
    "next_sequence_nr": "torch._C:_autograd._get_sequence_nr",
    "preserve_version": "torch.autograd.grad_mode:_unsafe_preserve_version_counter",
    "is_plain_backward": "torch.autograd:_is_checkpoint_valid",
    "retains_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "saved_tensors_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "will_engine_execute_node": "torch._C:_will_engine_execute_node",
    # Tracing on fake tensors.
    "ensure_cuda_device_guard": "torch._C:_ensureCUDADeviceGuardSet",
    "fake_tensor": "torch._subclasses.fake_tensor",
    "tracing_context": "torch._guards:TracingContext.try_get",
    "scoped_library": "torch.library:_scoped_library",
    "tracing": "torch._guards:tracing",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "no_python_dispatcher": "torch._dispatch.python:no_python_dispatcher",
    "get_decompositions": "torch._decomp:get_decompositions",
    "sympy_functions": "torch.utils._sympy.functions",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "functorch_unwrapped": "torch._C:_functorch.get_unwrapped",
    "to_functional": "torch._functorch._aot_autograd.functional_utils:to_fun",
    "from_functional": "torch._functorch._aot_autograd.functional_utils:from_fun",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "keep_source_lines_in_backward": (
        "torch._functorch._aot_autograd.logging_utils:setup_stacktrace_preservation_hooks"
    ),
    # Dynamo and AOTAutograd.
    "log_usage": "torch._C:_log_api_usage_once",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "autograd_function_apply": "torch._functorch.autograd_function:autograd_function_apply",
    "optimize": "torch._dynamo:optimize",
    "DynamoError": "torch._dynamo.exc:TorchDynamoException",
    "remove_from_cache": "torch._dynamo.eval_frame:remove_from_cache",
    "skip_code": "torch._dynamo.eval_frame:skip_code",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "RandomValueSource": "torch._dynamo.source:RandomValueSource",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "functorch_config": "torch._functorch.config",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "partitioner_op_kinds": "torch._functorch.partitioners:get_default_op_list",
    "InputMutationAOTOutput": "torch._functorch._aot_autograd.descriptors:InputMutationAOTOutput",
    "tag_activation_checkpoint": "torch._higher_order_ops.wrap:tag_activation_checkpoint",
    "wrap_activation_checkpoint": "torch._higher_order_ops.wrap:wrap_activation_checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, pkgutil.resolve_name(_NAMES[name]))


# Every call of a fusion asks this, so it is a C callable rather than a Python function.
is_profiling: Callable[[], bool] = functools.partial(
    getattr, torch.autograd.profiler, "_is_profiler_enabled"
)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """A DTensor's shard. `to_local()` would add a node to the autograd graph."""
    local: torch.Tensor = dtensor._local_tensor
    return local


class CollectiveBackend:
    """The methods of an NCCL or Gloo backend that have no public form."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.all_gather, self.reduce_scatter = backend._allgather_base, backend._reduce_scatter_base
        self.start_coalescing = backend._start_coalescing
        self.end_coalescing = backend._end_coalescing
        # Python reaches the backend's collectives on lists of tensors only through a group.
        group: Any = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
        kinds = dist.ProcessGroup.BackendType
        kind = kinds.NCCL if device.type == "cuda" else kinds.GLOO
        group._set_default_backend(kind)
        group._register_backend(torch.device(device.type), kind, backend)
        is_renamed = hasattr(group, "all_gather_single_coalesced")  # since torch 2.13
        self.all_gather_coalesced, self.reduce_scatter_coalesced = (
            (group.all_gather_single_coalesced, group.reduce_scatter_single_coalesced)
            if is_renamed
            else (group.allgather_into_tensor_coalesced, group.reduce_scatter_tensor_coalesced)
        )


def nccl_options(timeout: timedelta) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def gloo_options(timeout: timedelta, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = timeout, [gloo.create_device(hostname=address)]
    return options


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    """Its backend for each type of device, without the wrapper of TORCH_DISTRIBUTED_DEBUG."""
    return [getattr(x, "wrapped_pg", x) for x in map(group._get_backend, group._device_types)]


def before_default_group_is_set(hook: Callable[[dist.ProcessGroup], None]) -> None:
    """Has `init_process_group` call `hook` with each default group that it makes from now on."""
    install = dist.distributed_c10d._update_default_pg

    def install_after_hook(pg: dist.ProcessGroup | None) -> None:
        if pg is not None:
            hook(pg)
        install(pg)

    dist.distributed_c10d._update_default_pg = install_after_hook


def process_group_table(first_name: int) -> Any:
    """An empty table of process groups, with the fields of `torch.distributed`'s own."""
    names = (
        "pg_map pg_names pg_group_ranks pg_backend_config tags_to_pg pg_to_tag pg_coalesce_state"
    )
    maps: dict[str, Any] = {name: {} for name in names.split()}
    return types.SimpleNamespace(default_pg=None, group_count=first_name, comms=[], **maps)


def take_process_groups_from(table: Callable[[], Any]) -> Callable[[], None]:
    """Has `torch.distributed` use `table()` in place of its own, whenever that is not None.

    The result undoes that.
    """
    module: Any = dist.distributed_c10d
    own = module._world

    class Forwarding:
        def __getattr__(self, name: str) -> Any:
            return getattr(table() or own, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(table() or own, name, value)

    module._world = Forwarding()
    return functools.partial(setattr, module, "_world", own)


def forget_process_groups(table: Any) -> None:
    """Takes a table's groups out of the registry in which operators find them by name."""
    for name in table.pg_names.values():
        torch._C._distributed_c10d._unregister_process_group(name)


def set_apart(mesh: Any, number: int) -> None:
    """Makes a new `DeviceMesh` unequal to those with another number, since caches compare them."""
    mesh._thread_id = number
    vars(mesh).pop("_hash", None)


def process_groups() -> set[dist.ProcessGroup]:
    """All that `torch.distributed` has registered."""
    return set(dist.distributed_c10d._world.pg_map)


def version_of(x: torch.Tensor) -> int:
    """The counter that autograd raises at each in-place write. Inference tensors have none."""
    return 0 if x.is_inference() else x._version


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Counts the tensors on a storage, and one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_view(x: torch.Tensor) -> bool:
    return x._is_view()


def was_restrided(functional: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether a traced input has got new sizes, strides or storage, as from `t_` or `set_`."""
    from torch._functorch._aot_autograd.functional_utils import has_metadata_mutation

    return has_metadata_mutation(functional, original, check_only_storage_mutation=False)


@functools.cache
def grad_and_autocast_switches() -> tuple[Any, ...]:
    """What Dynamo's graphs call for `torch.no_grad`, `torch.autocast` and the like."""
    autocast = torch.amp.autocast_mode
    return torch._C._set_grad_enabled, autocast._enter_autocast, autocast._exit_autocast


def starts_vmap(target: Any) -> bool:
    """Returns whether Dynamo's graphs call this where they enter `torch.vmap`."""
    return getattr(target, "__name__", "") == "_vmap_increment_nesting"


@functools.cache
def ops_that_reach_into_autograd() -> tuple[Any, ...]:
    """What Dynamo's graphs call to differentiate, or to write behind autograd's back."""
    differentiate = torch.autograd.grad, torch.autograd.backward, torch._C._enter_dual_level
    autograd = torch._C._autograd
    return *differentiate, autograd._get_data_attr, torch.Tensor.set_  # type: ignore[attr-defined]


def gradient_hook_tables(x: torch.Tensor) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The hooks of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    return x._backward_hooks or {}, x._post_accumulate_grad_hooks or {}


def gradient_hooks(x: torch.Tensor) -> tuple[list[Any], list[Any]]:
    before, after = gradient_hook_tables(x)
    return [*before.values()], [*after.values()]


def foreach_function(name: str, *, in_place: bool) -> Callable[..., Any] | None:
    return getattr(torch, f"_foreach_{name}{'_' * in_place}", None)


def dtensor_spec(x: Any) -> Any:
    return x._spec


def new_dtensor(local: torch.Tensor, spec: Any) -> Any:
    """Wraps a shard. It skips DTensor's `__init__`, which is slow and does nothing."""
    kind = torch.distributed.tensor.DTensor
    return kind.__new__(kind, local, spec, requires_grad=False)


def new_dtensor_spec(mesh: Any, placements: Any, layout: torch.Tensor) -> Any:
    """The spec of a DTensor that has the global shape, strides and dtype of `layout`."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(layout.shape, layout.stride(), layout.dtype)
    return DTensorSpec(mesh, tuple(placements), meta)


def set_dtensor_spec(x: Any, spec: Any) -> None:
    x._spec = spec


def set_local_tensor(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def aten_operators() -> Iterator[Any]:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def is_composite(op: Any) -> bool:
    """Whether the operator is decomposed before `__torch_dispatch__`, outside inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


# These two are read for every parameter in every call, so they are C callables.
local_tensors = functools.partial(map, operator.attrgetter("_local_tensor"))
dtensor_specs = functools.partial(map, operator.attrgetter("_spec"))


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Any:
    """An object whose `check(*tensors)` compares their metadata with that of these, in C++."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    )


def has_own_dispatch(x: torch.Tensor) -> bool:
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def dtensor_op_handlers(dtensor_type: Any) -> dict[Any, Callable[..., Any]]:
    """The live table of the operators that bypass DTensor's own dispatch."""
    return dtensor_type._op_dispatcher._custom_op_handlers  # type: ignore[no-any-return]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live dictionary of the module's own parameters, in which an entry may be None."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live dictionary of the module's own buffers, in which an entry may be None."""
    return module._buffers


def module_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live dictionary of the module's children."""
    return module._modules


def call_with_hooks(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Does what calling the module does when it has no attribute `CALL_OVERRIDE`."""
    return module._call_impl(*args, **kwargs)


CALL_OVERRIDE = "_compiled_call_impl"  # Copies of a module lack it.


def base_of(x: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes `x` for a view of."""
    return x._base


def forbid_memory_access(x: torch.Tensor) -> None:
    """Makes a wrapper subclass raise an error where it would hand out its null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(x)


def restride(x: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a wrapper subclass the sizes and strides of `like`, without dispatching to it."""
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.as_strided_(x, like.shape, like.stride(), like.storage_offset())


def is_writable_view(x: torch.Tensor) -> bool:
    """False for a view from a custom `Function`, among others that autograd cannot make again."""
    autograd: Any = torch._C._autograd
    return bool(autograd._get_creation_meta(x) == autograd.CreationMeta.DEFAULT)


@contextlib.contextmanager
def without_mkldnn() -> Iterator[None]:
    """Unlike `torch.backends.mkldnn.flags`, this leaves oneDNN's other settings alone."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def watch_record_stream(note: Callable[[torch.Tensor, torch.Stream], None]) -> object:
    """Shows `note` each later call of `Tensor.record_stream`, which then does what it did before.

    The allocator cannot be asked about them. The cache keeps the registration alive.
    """

    def record_stream(keys: Any, x: torch.Tensor, stream: torch.Stream) -> None:
        note(x, stream)
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        torch.ops.aten.record_stream.default.redispatch(below, x, stream)

    library: Any = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", disable_dynamo(record_stream), "BackendSelect", with_keyset=True)
    return library


def outside_dispatch() -> Any:
    """A context that undoes what `__torch_dispatch__` switches off, but for autocast."""
    keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
    included = keys(key.BackendSelect) | keys(key.ADInplaceOrView)
    excluded = keys(key.AutocastCPU) | keys(key.AutocastCUDA)
    return torch._C._ForceDispatchKeyGuard(included, excluded)


@contextlib.contextmanager
def compiling_without_dynamo(fake_mode: Any) -> Iterator[None]:
    """Lets AOTAutograd take inputs of this mode, and makes it compile both passes at once."""
    config = __getattr__("functorch_config")
    with (
        torch._guards.tracing(torch._guards.TracingContext(fake_mode)),
        config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def as_if_from_dynamo(module: Any) -> torch.fx.GraphModule:
    """Has AOTAutograd read from the placeholders which inputs are parameters and buffers."""
    module.meta["dynamo_compile_id"], module._param_name_to_source = None, {}
    for node in module.graph.find_nodes(op="placeholder"):
        node._dynamo_source = None
    return module  # type: ignore[no-any-return]


def aot_metadata() -> Any:
    """What AOTAutograd has found out about the inputs and outputs of the graph being compiled."""
    return torch._guards.TracingContext.get().fw_metadata


def misplaces_an_output(metadata: Any) -> bool:
    """Whether AOTAutograd has misplaced an input that the graph writes to and returns.

    It forgets that the new values of inputs that are written to after the graph come first.
    """
    returned = (x.base_idx for x in metadata.output_info if x.output_type.name == "is_input")
    kinds = {metadata.input_info[k].mutation_type.name for k in returned}
    return "MUTATED_IN_GRAPH" in kinds and bool(metadata.num_mutated_inp_runtime_indices)


def written_and_aliased_inputs(metadata: Any) -> tuple[set[int], set[int]]:
    """The positions of the inputs that the graph writes to, and of those that outputs alias."""
    inputs, kinds = enumerate(metadata.input_info), ("alias_of_input", "is_input")
    written = {k for k, x in inputs if x.mutates_data or x.mutates_metadata}
    return written, {x.base_idx for x in metadata.output_info if x.output_type.name in kinds}


def schema_of(op: Any) -> Any:
    """The schema of an operator's overload, or None for any other callable."""
    return getattr(op, "_schema", None)


def sequence_nr(autograd_node: Any) -> int:
    """Autograd numbers its nodes in the order in which the forward pass creates them."""
    return autograd_node._sequence_nr()  # type: ignore[no-any-return]


def is_aot_node_of_plain_tensors(autograd_node: Any) -> bool:
    """Whether AOTAutograd made the node, for a function that has no tensor subclasses."""
    function = getattr(autograd_node, "_forward_cls", None)
    return getattr(function, "maybe_subclass_metadata", True) is None


def boxed(function: Any) -> Any:
    """Tells AOTAutograd to pass the arguments as one list, which the function may empty."""
    function._boxed_call = True
    return function


def module_without_code(root: torch.nn.Module, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """A `GraphModule` that writes its Python code only if that is run or logged."""
    from torch._logging._internal import trace_log
    from torch.fx._lazy_graph_module import _LazyGraphModule

    module: Any = _LazyGraphModule(root, graph)
    printed = module.print_readable

    def print_readable(print_output: bool = True, **options: Any) -> Any:
        """AOTAutograd asks for the text of each graph, in case TORCH_TRACE is set."""
        return printed(print_output, **options) if print_output or trace_log.handlers else ""

    module.print_readable = print_readable
    return module  # type: ignore[no-any-return]


def without_cpp_functionalization() -> Any:
    """A context that leaves functionalisation to `FunctionalTensorMode` alone."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    return torch._C._ExcludeDispatchKeyGuard(keys)
