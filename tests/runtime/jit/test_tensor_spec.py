"""Which calls share a key: traces ignore memory, and plans ignore autograd."""

import pytest
import torch

import distfuse as df
from distfuse.runtime.jit.tensor_spec import TensorSpec, call_key

CPU = torch.device("cpu")


def test_only_plans_depend_on_memory():
    flat = torch.zeros(17)
    dense = flat[:16].view(4, 4)
    variants = [dense, dense.T, flat[1:].view(4, 4), dense._neg_view()]
    assert len({call_key([x]) for x in variants}) == len(variants)
    assert call_key([dense]) == call_key([torch.ones(4, 4)])
    assert {call_key([x], trace_on=CPU) for x in variants} == {
        (TensorSpec((4, 4), torch.float32, CPU),)
    }


def test_only_traces_depend_on_gradients():
    plain, leaf = torch.zeros(4), torch.zeros(4, requires_grad=True)
    assert call_key([plain]) == call_key([leaf])
    assert call_key([leaf], trace_on=CPU)[0].requires_grad
    with torch.no_grad():
        assert call_key([leaf], trace_on=CPU) == call_key([plain], trace_on=CPU)


@pytest.mark.parametrize("trace_on", [None, CPU])
def test_a_number_counts_by_its_type_unless_the_graph_depends_on_it(trace_on):
    def keys(numbers, by_value):
        return len({call_key([x], [by_value], trace_on=trace_on) for x in numbers})

    assert keys([1.0, 2.0], False) == 1
    assert keys([1.0, 1, True], False) == 3
    assert keys([0.0, -0.0, float("nan"), float("nan")], True) == 3


@pytest.mark.parametrize("trace_on", [None, CPU])
def test_a_sharded_tensor_has_its_global_shape_and_sharding(trace_on):
    sharding = df.DeviceMesh([0, 1], names=["tp"]).sharding("tp")
    (entry,) = call_key([df.DistributedTensor(torch.ones(3), sharding, (5,))], trace_on=trace_on)
    assert TensorSpec(*entry)[:5] == ((5,), torch.float32, CPU, False, sharding)


def test_overlap_counts_once_an_argument_is_written_to():
    x = torch.zeros(4)
    shared, apart = [x, x], [x, x.clone()]
    assert call_key(shared) == call_key(apart)
    assert call_key(shared, updated={0}) != call_key(apart, updated={0})


def test_bad_arguments_get_keys_of_their_own():
    calls = [[torch.eye(2)], [torch.eye(2).to_sparse()], [None], [1], [2**63], [1, 1]]
    assert len({call_key(call, [False], {0}) for call in calls}) == len(calls)
