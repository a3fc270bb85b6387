"""Helpers for the tests of sharded definitions."""

import torch

import distfuse as df
from distfuse.planner.host_ir import Communicate
from tests.support import assert_matches, define, widened


def rank():
    return df.Communicator.instance().rank()


def here(x):
    return torch.as_tensor(x).to(df.Communicator.instance().device)


def shard(x, mesh, *entries):
    return df.distribute(here(x), mesh.sharding(*entries))


def run(function, *inputs):
    return define(function, inputs).execute(inputs)


def communications(fd, inputs):
    """Each communication's kind, and how many elements this rank contributes to it."""
    planned = fd._built().fusion.planned(inputs)
    nodes = (s.node for s, _ in planned.program.executed() if isinstance(s, Communicate))
    return [
        (
            type(node.op).__name__,
            sum(planned.evaluate(x.type.nbytes) // x.dtype.itemsize for x in node.args),
        )
        for node in nodes
    ]


def check_shards(function, reference, *inputs):
    """Returns the communications, once the results have matched."""
    fd = define(function, inputs)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs)))
    return communications(fd, inputs)


def on_meta(function, mesh, *tensors, dtype=torch.bfloat16):
    """A definition and its inputs, from each tensor's shape and its sharding's entries."""
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, _ in tensors]
    data_type = df.pytorch_utils.torch_dtype_to_nvfuser_dtype(dtype)
    with df.FusionDefinition() as fd:
        handles = [
            fd.define_tensor([-1] * len(shape), dtype=data_type, sharding=mesh.sharding(*entries))
            for shape, entries in tensors
        ]
        for output in function(fd.ops, *handles):
            fd.add_output(output)
    return fd, inputs
