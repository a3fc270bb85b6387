"""Recording: both styles, the trie, and mistakes in a definition."""

import pytest
import torch

import distfuse as df
from distfuse import DataType, FusionDefinition
from tests.support import define


def test_both_styles_and_any_spelling_share_one_fusion():
    class RowSums(FusionDefinition):
        def definition(self):
            self.add_output(self.ops.sum(self.define_tensor([-1, -1]), dims=(1,), keepdim=False))

    df.FusionCache.reset()
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor(shape=[-1, -1], dtype=DataType.Float), [1]))
    subclassed = RowSums()
    assert subclassed.id() is None
    assert subclassed.execute([torch.ones(2, 3)])[0].tolist() == [3, 3]
    assert (subclassed.id(), df.FusionCache.get().num_fusions()) == (fd.id(), 1)


def test_constants_that_compare_equal_are_still_told_apart():
    x = torch.ones(1, dtype=torch.int32)
    constants = [0, 0.0, -0.0, False, float("nan"), float("nan")]
    definitions = [define(lambda ops, x, c=c: x * c, [x]) for c in constants]
    assert len({fd.id() for fd in definitions}) == 5
    results = [fd.execute([x])[0] for fd in definitions[:3]]
    assert [y.dtype for y in results] == [torch.int32, torch.float64, torch.float64]
    assert [y.signbit().item() for y in results[1:]] == [False, True]


def test_repr_records_the_same_definition():
    mesh = df.DeviceMesh([[0, 1]], names=("dp", 'a "name"\n'))
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 4], sharding=mesh.sharding(mesh.names, None))
        rows, _ = fd.ops.tensor_sizes(x)
        _, mean = fd.ops.var_mean(fd.ops.reshape(x * 0.1 + float("-inf"), [rows, 2, 2]), [1])
        fd.add_output(mean)
    scope = vars(df).copy()
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope[f"distfuse_fusion_id{fd.id()}"](again)
    assert again.id() == fd.id()


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (
            lambda ops, x: ops.sum(x, [2]),
            RuntimeError,
            r"sum at test_fusion_definition.py:\d+: .* no axis 2",
        ),
        (lambda ops, x: ops.permute(x, [0, 0]), RuntimeError, "an axis twice"),
        (lambda ops, x: ops.matmul(x, x), RuntimeError, r"\[2, 3\] and \[2, 3\] do not fit"),
        (lambda ops, x: ops.reshape(x, [4, -1]), RuntimeError, "cannot reshape"),
        (lambda ops, x: ops.linear(x, ops.cast(x, DataType.Half)), RuntimeError, "one dtype"),
        (lambda ops, x: ops.permute(x, 1), TypeError, "dims must be a list"),
        (lambda ops, x: x + torch.ones(3), TypeError, "cannot take a torch.Tensor"),
        (lambda ops, x: x.size(0), RuntimeError, "only tensors can be outputs"),
    ],
)
def test_mistakes_are_reported_every_time(function, kind, message):
    for _ in range(2):
        with pytest.raises(kind, match=message):
            define(function, [torch.ones(2, 3)], static_sizes=True)


def test_a_complete_definition_cannot_grow_and_keeps_its_handles():
    with FusionDefinition() as fd:
        fd.add_output(x := fd.define_tensor([2]))
    with pytest.raises(RuntimeError, match="is complete"):
        fd.ops.neg(x)
    with pytest.raises(RuntimeError, match="another FusionDefinition"), FusionDefinition() as other:
        other.ops.neg(x)
