"""Private PyTorch names are spelled only in _torch.py and _dynamo.py, and all of them exist."""

import ast
import re
from pathlib import Path

import pytest
import torch

from distfuse import _torch

HOME = Path(_torch.__file__)
HOMES = HOME, HOME.with_name("_dynamo.py")
NEEDS_CUDA = {"current_cuda_device", "current_raw_stream", "is_stream_capturing"}
PRIVATE = re.compile(r"(^|[.:])_(?!_)")


def private_attributes(tree):
    """Yields the private attributes that the code reads from objects other than its own."""
    for node in ast.walk(tree):
        is_private = isinstance(node, ast.Attribute) and PRIVATE.match(node.attr)
        if is_private and ast.unparse(node.value) not in ("self", "cls"):
            yield node


# These are the attributes that _torch.py has accessors for, such as a tensor's `_version`.
WRAPPED = {node.attr for x in HOMES for node in private_attributes(ast.parse(x.read_text()))}
WRAPPED = (WRAPPED | {"_schema", "_forward_cls"}) - {"_C"}  # distfuse has a `_C` of its own.


def private_names(source):
    """Returns the private PyTorch names in the source. Operators under `torch.ops` are public."""
    tree, imported, paths = ast.parse(source), {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths |= {x.name for x in node.names}
            imported |= {x.asname or x.name: x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom):
            paths |= {f"{node.module}.{x.name}" for x in node.names}
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            paths.add(str(node.value))
    found = paths & WRAPPED  # as in getattr(x, "_version")
    for node in private_attributes(tree):
        root, _, rest = ast.unparse(node).partition(".")
        paths.add(f"{imported.get(root, root)}.{rest}")
        found |= {node.attr} & WRAPPED
    in_torch = (x for x in paths if x.startswith("torch.") and not x.startswith("torch.ops."))
    return found | {*filter(PRIVATE.search, in_torch)}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree as pytree", True),
        ("from torch._guards import detect_fake_mode", True),
        ("import torch; torch._foreach_add_(x, 1)", True),
        ("import torch.distributed as dist; dist.distributed_c10d._backend", True),
        ("from torch import Tensor; Tensor._make_subclass", True),
        ("import_module('torch._inductor')", True),
        ("x._version", True),
        ("getattr(op, '_schema')", True),
        ("import torch; torch.ops.aten._to_copy, torch.__version__", False),
        ("from distfuse import _torch; _torch.version_of(self._buffers)", False),
    ],
)
def test_the_search_tells_private_names_from_public_ones(source, is_private):
    assert bool(private_names(source)) == is_private


def test_no_other_module_spells_a_private_name():
    modules = (path for path in HOME.parent.rglob("*.py") if path not in HOMES)
    found = [f"{path}: {name}" for path in modules for name in private_names(path.read_text())]
    assert not found, "\n".join(["Take these from distfuse/_torch.py:", *found])


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.gpu] * (x in NEEDS_CUDA)) for x in _torch._NAMES],
)
def test_the_name_exists_in_this_pytorch(name):
    assert getattr(_torch, name) is not None


def test_accessors_of_tensors_and_operators():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(print)
    assert _torch.gradient_hooks(x) == ([print], [])
    number, y = _torch.next_sequence_nr(), x * 2
    assert _torch.sequence_nr(y.grad_fn) == number
    assert not _torch.is_aot_node_of_plain_tensors(y.grad_fn)
    assert (_torch.version_of(y), _torch.version_of(y.add_(1))) == (0, 1)
    assert _torch.schema_of(torch.ops.aten.add_.Tensor).is_mutable


def test_accessors_of_modules():
    module = torch.nn.BatchNorm1d(2)
    assert _torch.parameter_table(module)["weight"] is module.weight
    assert _torch.buffer_table(module)["running_mean"] is module.running_mean
    assert _torch.module_table(torch.nn.Sequential(module)) == {"0": module}


def test_contexts_restore_what_they_change():
    def flags():
        return _torch.functorch_config.force_non_lazy_backward_lowering

    before = flags()
    with _torch.compiling_without_dynamo(None), _torch.without_cpp_functionalization():
        assert flags() and _torch.aot_metadata() is None
    assert flags() == before
