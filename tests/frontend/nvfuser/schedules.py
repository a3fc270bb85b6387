"""Fusions with a `schedule` hook."""

import pytest
import torch

import distfuse as df
from distfuse.runtime.backends.choice import gpu_for
from tests.support import assert_matches, widened

P = df.ParallelType


class Scheduled(df.FusionDefinition):
    """`function` takes `ops` and the inputs. `hook` takes `sched`, the inputs and the outputs."""

    def __init__(self, function, examples, hook):
        super().__init__()
        self.function, self.examples, self.hook = function, examples, hook

    def definition(self):
        inputs = [*map(self.from_pytorch, self.examples)]
        outputs = self.function(self.ops, *inputs)
        self.handles = [*inputs, *outputs]
        for output in outputs:
            self.add_output(output)

    def schedule(self):
        self.hook(self.sched, *self.handles)


def check(case, inputs, hook):
    function, reference = case
    fd = Scheduled(function, inputs, hook)
    assert_matches(fd.execute(inputs), reference(*map(widened, inputs)))
    return fd


def matrix_and_row(device, rows=6, columns=512):
    return [torch.randn(rows, columns, device=device), torch.randn(columns, device=device)]


def require_tma(device):
    if not gpu_for(device).has_tma:
        pytest.skip("needs TMA")


def kernel_of(fd):
    (launch,) = (s for s in fd._last_programs()[0].steps if hasattr(s, "kernel"))
    return launch.kernel


def _softmax(ops, x, bias):
    shifted = x + bias
    powers = ops.exp(shifted - ops.max(shifted, [1], True))
    return [powers / ops.sum(powers, [1], True)]


def _moments(ops, x, bias):
    variance, mean = ops.var_mean(x * bias, [1], 0)
    return [mean, variance]


# Each takes a matrix, and a vector as long as its rows.
BIASED = (lambda ops, x, b: [ops.tanh(x + b) * x], lambda x, b: [(x + b).tanh() * x])
TWO_OUTPUTS = (lambda ops, x, b: [y := x * x, y - b], lambda x, b: [x * x, x * x - b])
TRANSPOSED = (lambda ops, x, b: [ops.permute(x + b, [1, 0]) * 2], lambda x, b: [(x + b).T * 2])
ROW_SUMS = (lambda ops, x, b: [ops.sum(x * b, [1])], lambda x, b: [(x * b).sum(1)])
COLUMN_SUMS = (lambda ops, x, b: [ops.sum(x, [0]) + b], lambda x, b: [x.sum(0) + b])
SOFTMAX = (_softmax, lambda x, b: [(x + b).softmax(1)])
MOMENTS = (_moments, lambda x, b: [(x * b).mean(1), (x * b).var(1, correction=0)])
