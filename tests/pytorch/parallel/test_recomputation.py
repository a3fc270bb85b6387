"""`parallelize(recompute=)` saves less, and changes no result."""

import copy

import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.ir.errors import ShardingError
from tests.pytorch.models import assert_same_gradients, batch_for, in_float64, llama, mlp
from tests.pytorch.modules import Function, check_step, with_reference
from tests.support import assert_matches


@pytest.fixture
def inputs():
    return {"input": df.DeviceMesh([0]).sharding()}


def saved_shapes(call):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(tuple(x.shape)) or x, lambda x: x
    ):
        return call(), shapes


def test_only_the_named_layers_are_recomputed_and_their_cache_is_written_once():
    model = llama(num_hidden_layers=3, use_cache=True)
    batch = batch_for(model, "cpu")
    reference, loss = in_float64(model, batch)
    inputs = {"input_ids": df.DeviceMesh([0]).sharding()}
    df.parallelize(model, inputs=inputs, recompute=["model.layers.[01]*"])
    output, shapes = saved_shapes(lambda: model(**batch))
    output.loss.backward()
    assert shapes.count((4, 10, 48)) + shapes.count((40, 48)) == 3  # of the last layer's MLP
    assert output.past_key_values.get_seq_length() == 10
    assert_matches([output.loss.detach()], loss)
    assert_same_gradients(model, reference)


def test_running_means_and_dropout_masks_are_those_without_recomputation(inputs):
    first = nn.Sequential(*(mlp(nn.BatchNorm1d(16), nn.Dropout(), nn.ReLU(True)) for _ in "ab"))
    second, x = copy.deepcopy(first), torch.randn(5, 8)
    for model, recompute in (first, []), (second, ["*"]):
        df.parallelize(model, inputs=inputs, recompute=recompute)
        torch.manual_seed(1)
        y, shapes = saved_shapes(lambda: model(x))  # noqa: B023
        y.square().sum().backward()
        assert ((5, 16) in shapes) == (not recompute)
    torch.testing.assert_close(*map(df.full_state_dict, (first, second)))
    torch.testing.assert_close(
        *([x.grad.to_local() for x in m.parameters()] for m in (first, second))
    )


def test_a_module_with_a_graph_break_is_not_recomputed(inputs):
    branch = Function(lambda x: x.sin() if x.sum() > 0 else x.cos())
    model, reference = with_reference(nn.Sequential(mlp(branch), mlp()), "cpu")
    df.parallelize(model, inputs=inputs, recompute=["*"])
    check_step(model, reference, torch.randn(5, 8))
    assert "A Sequential is not recomputed" in model.explain()


def test_bad_patterns_leave_the_model_as_it_was(inputs):
    model = mlp()
    with pytest.raises(TypeError, match="a list of patterns, not '0'"):
        df.parallelize(model, inputs=inputs, recompute="0")
    with pytest.raises(ShardingError, match="'layers' matches no submodule"):
        df.parallelize(model, inputs=inputs, recompute=["layers"])
    assert type(model[0].weight) is nn.Parameter
