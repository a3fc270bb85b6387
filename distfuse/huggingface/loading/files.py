"""Opens a file of weights as lazy tensors, or raises an `OSError` that names it.

The `safetensors` library checks a file, but does not read it: it would either read a whole tensor
for any part of it, or map the file, whose pages then count as this rank's memory.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator, Sequence
from io import BufferedReader

import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from distfuse.huggingface.loading.lazy import LazyTensor, copy_part

BYTES_PER_READ = 4 << 20
_GIT_LFS_POINTER = b"version https://git-lfs"


def open_weights(path: str, weights_only: bool, stack: contextlib.ExitStack) -> dict[str, Tensor]:
    """Returns the file's tensors, which can be read until `stack` closes."""
    with naming(path):
        file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
        if file.peek().startswith(_GIT_LFS_POINTER):
            raise ValueError("it is a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
        if not path.endswith(".safetensors"):
            mapped = load_state_dict(path, weights_only=weights_only, disable_mmap=False)
            return {
                name: LazyTensor(x, functools.partial(copy_part, x.detach()))
                for name, x in mapped.items()
                if isinstance(x, Tensor)
            }
        try:
            safetensors.safe_open(path, "pt", backend="pread")
        except safetensors.SafetensorError as error:
            size = os.path.getsize(path)
            raise ValueError(f"it is truncated or damaged, at {size:,} bytes. {error}") from error
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        tensors: dict[str, Tensor] = {}
        for name, entry in header.items():
            if (dtype := str_to_torch_dtype.get(entry["dtype"])) is None:
                raise ValueError(f"{name} has the unknown type {entry['dtype']}.")
            like = torch.empty(entry["shape"], dtype=dtype, device="meta")
            offset = file.tell() + entry["data_offsets"][0]
            read = functools.partial(_read, file, offset, like.shape, dtype)
            tensors[name] = LazyTensor(like, read)
        return tensors


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise OSError(f"Cannot read {path}: {str(error) or repr(error)}") from error


def _read(
    file: BufferedReader,
    offset: int,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor,
    starts: Sequence[int],
) -> None:
    """Reads the rows that `out` has a part of, a few at a time."""
    if not out.numel():
        return
    if not shape:
        shape, out, starts = [1], out[None], [0]
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    offset += starts[0] * row_bytes
    if row_bytes > BYTES_PER_READ:
        for k, row in enumerate(out):
            _read(file, offset + k * row_bytes, shape[1:], dtype, row, starts[1:])
        return
    for rows in out.split(BYTES_PER_READ // row_bytes):
        data = torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cpu")
        with naming(file.name):
            file.seek(offset)
            if file.readinto(data.numpy().data) < len(data):
                raise ValueError("it was truncated while it was being read.")
        copy_part(data.view(dtype).view(len(rows), *shape[1:]), rows, [0, *starts[1:]])
        offset += len(data)
