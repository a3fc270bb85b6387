"""The definitions in format1.dfus, in the order of their ids. Never write that file again."""

import distfuse as df
from distfuse import DataType

ONE_RANK = df.DeviceMesh([[0]], names=("dp", "tp"))
FOUR_RANKS = df.DeviceMesh([[3, 1], [0, 2]], names=("données", "tp"))


def constants(fd):
    x = fd.define_tensor([-1, 3], contiguity=[True, False], stride_order=[1, 0])
    for number in (2.5, -0.0, float("-inf"), float("nan")):
        fd.add_output(fd.ops.mul(x, fd.define_scalar(number)))
    n = fd.define_tensor([1], contiguity=[None], dtype=DataType.Int)
    fd.add_output(fd.ops.add(n, -(2**62) - 1))
    fd.add_output(fd.ops.add(n, fd.define_scalar(True)))
    fd.add_output(fd.ops.mul(x, fd.define_scalar(1.5 - 2j, DataType.ComplexFloat)))


def scalars_and_vectors(fd):
    x = fd.define_tensor([-1, -1], dtype=DataType.BFloat16)
    scale, shape = fd.define_scalar(DataType.Double), fd.define_vector(2)
    y = fd.ops.reshape(fd.ops.mul(fd.ops.cast(x, DataType.Double), scale), shape)
    variance, mean = fd.ops.var_mean(y, [1], correction=0, keepdim=True)
    fd.add_output(variance)
    fd.add_output(mean)
    fd.add_output(fd.ops.reshape(y, [x.size(1), 1, -1]), stride_order=[0, 1, 2])


def sharded_on_one_rank(fd):
    x = fd.define_tensor([-1, 3], sharding=ONE_RANK.sharding("dp", "tp"))
    fd.add_output(fd.ops.reshard(fd.ops.sum(x, [0]), ONE_RANK.sharding(None)))


def sharded_on_four_ranks(fd):
    x = fd.define_tensor([-1, 3], sharding=FOUR_RANKS.sharding(("tp", "données"), None))
    fd.add_output(fd.ops.reshard(fd.ops.neg(x), FOUR_RANKS.sharding(None, "tp")))


def record_all():
    recorded = []
    for function in (constants, scalars_and_vectors, sharded_on_one_rank, sharded_on_four_ranks):
        with df.FusionDefinition() as fd:
            function(fd)
        recorded.append(fd)
    return recorded
