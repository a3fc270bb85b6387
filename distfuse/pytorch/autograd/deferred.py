"""Chooses, for each call, between the variants of a graph that has early gradients.

fx/partition/early_gradients.py makes the variants. The *chunked* forward pass never holds all the
logits, and leaves them to be computed when they are first read. That takes one more matmul, as does
a gradient for them. So once two calls in a row have needed it, the graph keeps them *whole* again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse.pytorch.autograd.lazy_tensor import LazyTensor
from distfuse.pytorch.fx.fx_meta import device_of
from distfuse.pytorch.fx.partition import tangents
from distfuse.pytorch.fx.partition.early_gradients import EarlyGradients
from distfuse.runtime.tensor.distributed_tensor import local_of, with_local

Boxed = Callable[[list[Any]], Any]


class Variants:
    """Both passes of one graph. A saved value that a call does without is an empty vector."""

    def __init__(self, early: EarlyGradients, forward: fx.Graph, *, cuda_graphs: bool) -> None:
        self.early, self._device, self._cuda_graphs = early, device_of(forward), cuda_graphs
        self.is_chunked = True
        self._calls = 0
        self._missed: int | None = None  # the last call whose logits were needed

    def begin(self) -> bool:
        """Starts a call, and returns whether it is chunked."""
        self._calls += 1
        # A replay of the caller's CUDA graph could not renew a lazy result.
        is_captured = self._device.type == "cuda" and _torch.is_stream_capturing()
        # A `checkpoint` around the call repeats it, and must get the same saved tensors then.
        return self.is_chunked and not is_captured and not _torch.saved_tensors_hooks(True)

    def completed(self, outputs: Sequence[Any], *, is_chunked: bool) -> list[Any]:
        early, outputs = self.early, [*outputs]
        for k in early.large if is_chunked else range(early.added):
            outputs[early.visible + k] = torch.empty(0, device=self._device)
        return outputs

    def deferred(
        self, compute: Callable[..., Any], operands: list[Any], held: set[Any], *, adapts: bool
    ) -> Callable[[], Any]:
        """Returns a function that computes the result once, from the operands as they are now.

        It copies those in the `held` memories, which the user can write to, as an optimiser does.
        With CUDA graphs it copies all, since the next replay needs their memory.
        Unless it `adapts`, a read changes no later call, and so one rank may make it alone.
        """
        call = self._calls
        for k, x in enumerate(operands):
            if isinstance(local := local_of(x), Tensor):
                is_held = self._cuda_graphs or local.untyped_storage() in held
                operands[k] = with_local(x, local.detach().clone() if is_held else local.detach())

        @functools.cache
        def computed() -> Any:
            if adapts:
                self._note_miss(call)
            with torch.inference_mode(False), torch.no_grad(), _torch.DisableAutocast():
                result = compute(*operands)
            for x in map(local_of, operands):
                if isinstance(x, Tensor) and x.is_cuda:
                    x.record_stream(torch.cuda.current_stream(x.device))
            operands.clear()
            return result

        return computed

    def _note_miss(self, call: int) -> None:
        self.is_chunked &= self._missed != call - 1
        self._missed = call

    def forward(self, module: fx.GraphModule, build: Callable[[fx.Graph], Boxed]) -> Boxed:
        """Returns the forward pass for plain tensors."""
        early = self.early
        chunked = build(early.chunked_forward(module.graph))
        whole = functools.cache(lambda: build(early.whole_forward(module.graph)))
        compute = fx.GraphModule(module, early.recipe).forward

        def run(arguments: list[Any]) -> list[Any]:
            if not self.begin():
                return self.completed(whole()(arguments), is_chunked=False)
            held = memories(arguments)
            outputs = self.completed(chunked(arguments), is_chunked=True)
            if early.result is not None:
                held |= memories(outputs[: early.visible])
                operands, empty = [outputs[k] for k in early.operands], outputs[early.result]
                computed = self.deferred(compute, operands, held, adapts=True)
                outputs[early.result] = LazyTensor(computed, empty.shape[1:], empty)
            return outputs

        return run

    def backward(self, module: fx.GraphModule, build: Callable[[fx.Graph], Boxed]) -> Boxed:
        early, original = self.early, module.graph
        others = [k for name, k in tangents.positions(original).items() if name in early.others]
        variants = {
            "whole": ({}, range(early.added)),
            "scaled": (early.scaled, early.large),
            "recomputed": (early.recomputed, early.large),
        }
        built = functools.cache(lambda name: build(early.backward(original, *variants[name])))

        def run(arguments: list[Any]) -> Any:
            if arguments[early.first_saved + early.large[0]].shape != (0,):
                name = "whole"
            elif all(arguments[k] is None for k in others):
                name = "scaled"
            else:
                name = "recomputed"
                self._note_miss(self._calls)
            for k in reversed(variants[name][1]):
                del arguments[early.first_saved + k]
            return built(name)(arguments)

        return run


def memories(values: Iterable[Any]) -> set[Any]:
    return {x.untyped_storage() for x in map(local_of, values) if isinstance(x, Tensor)}
