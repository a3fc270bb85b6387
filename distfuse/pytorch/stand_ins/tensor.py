"""`StandIn`: a tensor of the global shape, which owns no memory and stands for a sharded value.

What an operator on one does depends on where it is called:

- Inside a call of a parallelised model, or a backward pass, it runs on the shards (eager.py).
- Elsewhere the script is reading a result. That gathers the value once, so all ranks of its mesh
  must read it or none. An unread result, such as the logits beside a loss, costs nothing.

Autograd sees global shapes throughout, so the gradient of a stand-in is another one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Replicate

from distfuse import _torch
from distfuse._torch import DisableTorchFunctionSubclass, pytree
from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx.fx_meta import aten, order_of
from distfuse.pytorch.fx.writes import BATCH_NORMS, tensors_among, written_by
from distfuse.pytorch.stand_ins import eager
from distfuse.pytorch.stand_ins.call import current
from distfuse.pytorch.stand_ins.storage import Alias, Storage, View, replay
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    distribute,
    local_of,
    with_local,
)


def _functions(names: str) -> frozenset[Any]:
    """Returns what `__torch_function__` gets for these methods and properties."""
    found = (getattr(Tensor, name) for name in names.split())
    return frozenset(x if callable(x) else x.__get__ for x in found)


_METADATA = _functions(
    """shape ndim dtype device layout is_cuda is_cpu is_meta is_sparse is_nested
    is_mkldnn is_quantized itemsize nbytes size stride storage_offset dim ndimension numel nelement
    element_size is_contiguous is_floating_point is_complex is_conj is_neg is_inference get_device
    __len__ __hash__ _version _base _is_view"""
)
# These concern the tensor's own place in autograd's graph, which a gathered copy does not share.
_WATCH_GRADIENT = _functions("register_hook retain_grad")
_AUTOGRAD = _WATCH_GRADIENT | {
    *_functions("grad grad_fn is_leaf retains_grad requires_grad_ detach_"),
    *(Tensor.register_post_accumulate_grad_hook, Tensor.grad.__set__, Tensor.requires_grad.__set__),  # type: ignore[attr-defined, union-attr]
}
_REQUIRES_GRAD = _functions("requires_grad")  # A write to the gathered copy may change it.
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_RESHAPE_IN_PLACE = _functions(
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ as_strided_ resize_ resize_as_"
)
# These read memory without calling an operator.
NEED_MEMORY = _functions(
    """tolist numpy data_ptr untyped_storage storage __array__ __repr__ __format__ __deepcopy__
    __reduce_ex__ __dlpack__ __cuda_array_interface__ apply_ map_ record_stream"""
)
_NOT_SPARSE = "A sharded tensor or its gradient cannot be sparse. Give an Embedding sparse=False."


class StandIn(Tensor):
    __slots__ = ("alias", "is_link", "outside_writes", "read")

    alias: Alias
    is_link: bool  # whether it stands for its owner itself, and not for `owner.detach()` or a view
    outside_writes: int  # to its owner, when it was made
    # The gathered tensor, and the autograd nodes that it and the stand-in had at first.
    read: tuple[Tensor, Any, Any] | None

    def __new__(cls, alias: Alias, like: Tensor) -> StandIn:
        self: StandIn = _torch.make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=local_of(alias.storage.outline).device,
        )
        _torch.forbid_memory_access(self)
        self.alias, self.outside_writes, self.read = alias, alias.storage.outside_writes(), None
        self.is_link = False
        return self

    def __coerce_same_metadata_as_tangent__(self, *expected: Any) -> StandIn:
        """Lets AOTAutograd take a stand-in for the plain gradient that it traced."""
        return self

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if function in _METADATA:
                return function(*args, **kwargs)
            if function in _REQUIRES_GRAD:
                return operand(args[0]).requires_grad
            if function in _AUTOGRAD:
                x = _in_autograd(args[0], is_watched=function in _WATCH_GRADIENT)
                return function(x, *args[1:], **kwargs)
            if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _set_data(*args)
            if function in _RESHAPE_IN_PLACE and isinstance(args[0], StandIn):
                return _reshaped(function, args[0], args[1:], kwargs)
            if function in _BACKWARD:
                args, kwargs = _with_edges(function, args, kwargs)
            elif function in NEED_MEMORY:
                x = whole(args[0])
                x = x.detach().requires_grad_(x.requires_grad) if args[0].is_leaf else x
                return function(x, *args[1:], **kwargs)
            elif current() or _torch.is_in_backward():
                args, kwargs = pytree.tree_map_only(Tensor, operand, (args, kwargs))
                return function(*args, **kwargs)
            first = args[0] if args else None
            is_trained = isinstance(first, StandIn) and first.is_leaf and first.requires_grad
            args, kwargs = pytree.tree_map_only(StandIn, _for_script, (args, kwargs))
            if any(isinstance(x, StandIn) for x in pytree.tree_leaves((args, kwargs))):
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
        return first if is_trained and result is args[0] else result  # as in `x -= x.grad`

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            # In inference mode, composite operators arrive whole. Some are views only at times.
            if _torch.is_composite(op):
                return op.decompose(*args, **kwargs)
            if op.is_view or op is aten._unsafe_view.default:
                return _view(op, args[0], args[1:], kwargs)
            if op is aten.set_.source_Tensor:
                return _set_data(*args)
            if torch.Tag.inplace_view in op.tags:
                return _view_in_place(op, args[0], args[1:], kwargs)
            if kwargs.get("layout") not in (None, torch.strided):
                raise DistfuseError(_NOT_SPARSE)
            written = written_by(op, args, kwargs)
            operands = tensors_among((*args, *kwargs.values()))
            aliases = {id(x): _alias_of(x) for x in operands if isinstance(x, StandIn | DTensor)}
            given = pytree.tree_map(lambda x: aliases.get(id(x), x), (args, kwargs, written))
            # Autograd has saved the running statistics, and does not expect their versions to rise.
            with _torch.preserve_version((*written,) if op in BATCH_NORMS else ()):
                results = pytree.tree_map_only(Storage, of, eager.run(op, *given))
            return _with_written_arguments(op, written, results)


def of(x: Storage | Tensor, kind: type[StandIn] = StandIn) -> Any:
    """Returns a stand-in for all of a storage. A plain tensor stands for itself."""
    if not isinstance(x, Storage):
        return x
    like = torch.empty_permuted(x.outline.shape, x.order, dtype=x.outline.dtype, device="meta")
    return kind(Alias(x, x.casts), replay(x.casts, like))


def linked(
    x: DTensor | DistributedTensor,
    name: str,
    in_use: Sharding | None = None,
    dtype: torch.dtype | None = None,
    *,
    is_argument: bool = False,
) -> StandIn:
    """Returns a stand-in for a parameter or argument. Writes and gradients go back to that.

    With a `dtype`, it stands for a cast to that type, and cannot be written to.
    """
    if isinstance(x, DTensor) and any(p.is_partial() for p in x.placements):
        x = x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])
    owner = x if isinstance(x, DTensor) else x.local
    value = None if isinstance(x, DTensor) else with_local(x, owner.detach())
    storage = Storage(value, tuple(range(len(x.shape))), owner, name, in_use)
    storage.casts = (View(aten._to_copy.default, (), {"dtype": dtype}, None),) if dtype else ()
    is_parameter, kind = isinstance(x, nn.Parameter) and not is_argument, StandIn
    if is_parameter:
        kind = parameter_type(storage.value.sharding, x.dtype, in_use)  # type: ignore[union-attr]
    with torch.inference_mode(False), torch.enable_grad():
        made: StandIn = _Link.apply(owner, storage, kind)  # type: ignore[no-untyped-call]
    made.is_link = True
    if is_parameter:
        made.__dict__ = x.__dict__  # A model may keep attributes on its parameters.
    return made


def renewed(x: StandIn) -> bool:
    """Lets a parameter's stand-in serve another call, unless an operator may have saved it.

    That operator's backward pass must still notice that the parameter has changed since.
    """
    storage = x.alias.storage
    if not storage.is_read:
        x.outside_writes = storage.outside_writes()
    return x.outside_writes == storage.outside_writes()


class ParameterStandIn(StandIn):
    """Stands for a whole parameter."""

    __slots__ = ()


@functools.cache
def parameter_type(stored: Sharding, dtype: torch.dtype, in_use: Sharding | None) -> type[StandIn]:
    """Returns a class for each way of storing and gathering, so that Dynamo's guards cover it."""
    return type("ParameterStandIn", (ParameterStandIn,), {"__slots__": ()})


def operand(x: Tensor) -> Tensor:
    """Returns what autograd must see in place of `x` in an operator or a graph."""
    if isinstance(x, DTensor):
        return linked(x, "a DTensor", is_argument=True)
    if isinstance(x, StandIn) and x.read and x.read[0].grad_fn is not x.read[1]:
        return x.read[0]  # The script has written to the gathered tensor, with a gradient.
    return x


def value_of(x: StandIn) -> DistributedTensor | Tensor:
    """Returns the elements as a program reads them. For a view, they may be a copy."""
    if not x.alias.views:
        return x.alias.storage.for_reading()
    made = eager.run(aten.alias.default, (x.alias,), {})
    value: DistributedTensor | Tensor = made.value if isinstance(made, Storage) else made
    return value


def resharded(x: DistributedTensor | Tensor, sharding: Sharding) -> Tensor:
    """Returns this rank's shard of `x` in `sharding`."""
    value = value_of(x) if isinstance(x, StandIn) else x
    if isinstance(value, Tensor):
        return distribute(value, sharding).local
    if value.sharding != sharding:
        storage = Storage(value, tuple(range(len(x.shape))), in_use=sharding)
        made = eager.run(aten.clone.default, (Alias(storage),), {})
        local: Tensor = local_of(made.value if isinstance(made, Storage) else made)
        return local
    return value.local.contiguous()


def whole(x: StandIn) -> Tensor:
    """Returns a plain tensor with the elements of `x`, linked to it in autograd's graph.

    A result is gathered only once. The plain tensor then holds its elements, so that a write to
    either of them shows in both.
    """
    if x.read and (x.grad_fn is x.read[2] or x.read[0].grad_fn is not x.read[1]):
        return x.read[0]
    with torch.inference_mode(False), torch.enable_grad():  # Later reads may need a gradient.
        base = _torch.base_of(x)
        if isinstance(base, StandIn) and _is_read_through(base, x):
            made = replay(x.alias.views[len(base.alias.views) :], whole(base))
        else:
            made = _Read.apply(x)  # type: ignore[no-untyped-call]
    if x.alias.storage.owner is None and not (x.is_leaf and x.requires_grad):
        x.read = made, made.grad_fn, x.grad_fn  # A leaf's node would refer back to it.
    return made


def _is_read_through(base: StandIn, view: StandIn) -> bool:
    """Returns whether to take the view of the gathered base, which a write's gradient must reach.

    That bypasses the view's own autograd node, so the node must do no more than undo the view.
    """
    if not (view.requires_grad and base.requires_grad and _torch.is_writable_view(view)):
        return False
    return operand(base) is not base or not view.alias.storage.is_watched


def _reshaped(function: Any, x: StandIn, args: Any, kwargs: dict[str, Any]) -> StandIn:
    """Runs a method such as `squeeze_` on the stand-in itself, which answers for the shape."""
    if (written := operand(x)) is x:
        function(x, *args, **kwargs)
        return x
    read = x.read
    function(written, *args, **kwargs)
    with torch.no_grad():
        function(x, *args, **kwargs)
    x.read = read
    return x


def _for_script(x: StandIn) -> Tensor:
    """Returns what a script gets for a stand-in that has outlived the model's call."""
    owner = x.alias.storage.owner
    if not isinstance(owner, DTensor):
        return whole(x)
    return owner if _is_all_of_owner(x) else x


def _is_all_of_owner(x: StandIn) -> bool:
    return x.is_link and len(x.alias.views) == len(x.alias.storage.casts)


def _in_autograd(x: StandIn, *, is_watched: bool) -> Tensor:
    storage = x.alias.storage
    if isinstance(storage.owner, DTensor) and _is_all_of_owner(x):
        return storage.owner
    if is_watched and storage.is_interior and not x.is_leaf:
        raise DistfuseError(
            f"The gradient of this {list(x.shape)} result is not available: the model computed "
            "other results from it, in the same graph, so a part of that gradient is never stored. "
            "Call torch._dynamo.graph_break() in forward right after the tensor is made."
        )
    if x.is_leaf:
        x.read = None  # It may come to require a gradient.
    elif is_watched and isinstance(base := _torch.base_of(x), StandIn):
        if x.read and _is_read_through(base, x):
            return x.read[0]
        storage.is_watched = True
    return operand(x)


def _with_edges(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Replaces the stand-ins among the `inputs` of a backward pass by their gradient edges."""

    def edges(inputs: Any) -> Any:
        def edge(x: StandIn) -> Any:
            return get_gradient_edge(_in_autograd(x, is_watched=True))

        return pytree.tree_map_only(StandIn, edge, inputs)

    if function is torch.autograd.grad:
        return (args[0], edges(args[1]), *args[2:]), kwargs
    return args, kwargs | {"inputs": edges(kwargs.get("inputs"))}


def _set_data(x: Tensor, new: Tensor) -> Tensor:
    """Does `x.data = new`, which Dynamo traces as `set_`."""
    if not isinstance(x, StandIn):
        assert isinstance(new, StandIn)
        x.data = replay(new.alias.views, new.alias.storage.whole())
    elif (x.shape, x.dtype) != (new.shape, new.dtype):
        raise DistfuseError(
            f"Inside a parallelised model, the .data of a sharded {x.dtype}{list(x.shape)} cannot "
            f"become a {new.dtype}{list(new.shape)}. Assign a new tensor to the attribute instead."
        )
    elif x.alias.storage.owner is not None:
        storage = x.alias.storage
        assert isinstance(storage.value, DistributedTensor)
        storage.check_writable()
        storage.value.local.copy_(resharded(operand(new), storage.value.sharding))
    else:
        value = value_of(new) if isinstance(new, StandIn) else new.detach()
        x.alias, x.read = Alias(Storage(value, order_of(x), is_saved=True)), None
    return x


def _alias_of(x: StandIn | DTensor) -> Alias:
    if isinstance(x, DTensor):
        return Alias(Storage(None, tuple(range(x.ndim)), x))
    storage = x.alias.storage
    storage.is_read = True
    if storage.outside_writes() != x.outside_writes and _torch.is_in_backward():
        raise modified_error(storage.name)
    return x.alias


def modified_error(name: str) -> DistfuseError:
    return DistfuseError(
        f"The backward pass needs the old values of {name}, which was modified by an inplace "
        "operation. Run backward first, or forward again."
    )


def _on_meta(x: StandIn) -> Tensor:
    value = x.alias.storage.outline
    base = torch.empty_permuted(
        value.shape, x.alias.storage.order, dtype=value.dtype, device="meta"
    )
    return replay(x.alias.views, base)


def _view(op: Any, x: StandIn, args: Any, kwargs: dict[str, Any]) -> Any:
    def view(like: Tensor, part: int | None) -> StandIn:
        is_same = op in (aten.detach.default, aten.alias.default)
        views = x.alias.views if is_same else (*x.alias.views, View(op, args, kwargs, part))
        with torch.inference_mode(x.is_inference()):  # A view is of its base's kind.
            made = StandIn(Alias(x.alias.storage, views), like)
        made.outside_writes = x.outside_writes
        return made

    made = op(_on_meta(x), *args, **kwargs)
    return view(made, None) if isinstance(made, Tensor) else [*map(view, made, range(len(made)))]


def _view_in_place(op: Any, x: StandIn, args: Any, kwargs: dict[str, Any]) -> StandIn:
    """Runs an operator such as `squeeze_`, which changes the metadata of `x` and no element."""
    name, _, overload = op.__name__.partition(".")
    as_view = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if not (isinstance(x, StandIn) and getattr(as_view, "is_view", False)):
        raise DistfuseError(f"{name} cannot change a sharded tensor. Make a new tensor instead.")
    made = _view(as_view, x, args, kwargs)
    _torch.restride(x, made)
    x.alias, x.read = made.alias, None
    return x


def _with_written_arguments(op: Any, written: list[Tensor], results: Any) -> Any:
    """Puts the arguments that an in-place operator returns among its results."""
    returns = _torch.schema_of(op).returns
    if not any(x.alias_info for x in returns):
        return results if returns else None
    if len(returns) == 1:
        return written[0]
    return tuple(written.pop(0) if x.alias_info else y for x, y in zip(returns, results))


class _Link(torch.autograd.Function):
    """Makes a stand-in from its owner, and gives the owner its gradient in its own sharding."""

    @staticmethod
    def forward(ctx: Any, owner: Tensor, storage: Storage, kind: type[StandIn]) -> Any:
        assert isinstance(storage.value, DistributedTensor)
        ctx.sharding, ctx.dtype = storage.value.sharding, owner.dtype
        ctx.spec = _torch.dtensor_spec(owner) if isinstance(owner, DTensor) else None
        ctx.set_materialize_grads(False)
        return of(storage, kind)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        refuse_second_derivatives()
        if gradient.is_sparse:
            raise DistfuseError(_NOT_SPARSE)
        with DisableTorchFunctionSubclass():
            # This copies, since others may hold the gradient too.
            local = resharded(gradient, ctx.sharding).to(ctx.dtype, copy=True)
        return DTensor(local, ctx.spec, requires_grad=False) if ctx.spec else local, None, None


class _Read(torch.autograd.Function):
    """Gathers a stand-in. Its gradient is sharded as it was, which sends nothing."""

    @staticmethod
    def forward(ctx: Any, x: StandIn) -> Tensor:
        storage, views = x.alias
        ctx.sharding = None if views else getattr(storage.value, "sharding", None)
        ctx.order = storage.order
        made = storage.whole()
        if storage.owner is None:
            storage.gathered_from = getattr(storage.for_reading(), "sharding", None)
            is_copy = made is not local_of(storage.value)
            made = made.clone() if storage.is_saved and not is_copy else made
            storage.held, storage.is_saved, storage.is_gathered = made, False, True
        return replay(views, made).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gradient = plain_gradient(gradient)
        if ctx.sharding is None or isinstance(gradient, StandIn):
            return gradient
        refuse_second_derivatives()
        return of(eager.result(distribute(gradient, ctx.sharding), ctx.order))


def plain_gradient(x: Any) -> Any:
    """Undoes a DTensor, which comes back from a sum such as `loss + weight.square().sum()`."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def refuse_second_derivatives() -> None:
    """Raises an error in a backward pass that records its own graph."""
    if torch.is_grad_enabled():
        raise DistfuseError("distfuse has no second derivatives, so create_graph must be False.")
