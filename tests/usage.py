"""Measures what a rank really computes and holds on a CPU, from the ATen calls that it makes."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Usage(TorchDispatchMode):
    """Counts the scores of the attention kernel's calls, and the peak of the bytes allocated."""

    def __init__(self):
        super().__init__()
        self.scores, self.peak, self._sizes = 0, 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "flash_attention_for_cpu" in func.name():
            given = dict(zip((x.name for x in func._schema.arguments), args))
            (batch, heads, queries, _), keys = given["query"].shape, given["key"].shape[2]
            is_causal = given.get("is_causal")
            rows = (min(i + 1, keys) if is_causal else keys for i in range(queries))
            self.scores += batch * heads * sum(rows)
        results = func(*args, **kwargs or {})
        old = {*map(id, _storages(args))}
        self._sizes.update((x, x.nbytes()) for x in _storages(results) if id(x) not in old)
        self.peak = max(self.peak, sum(self._sizes.values()))
        return results


def _storages(tree):
    return [x.untyped_storage() for x in tree_leaves(tree) if type(x) is torch.Tensor]
