"""A host function passes small buffers on, but none that the caller or a library call sees."""

import torch

from distfuse.runtime.executor import reuse
from tests.support import assert_matches, define, widened


def test_layers_take_the_buffers_of_earlier_ones(device, monkeypatch):
    def function(ops, x):
        results = []
        for _ in range(4):
            x = ops.tanh(ops.sub(x, ops.div(ops.sum(x, [0], keepdim=True), 16.0)))
            x = ops.sub(x, ops.div(ops.sum(x, [1], keepdim=True), 16.0))
            results.append(x)
        return results[::3]

    found, donors = {}, reuse.donors
    monkeypatch.setattr(reuse, "donors", lambda program: found.update(donors(program)) or found)
    given = torch.randn(24, 40, device=device)
    x, expected = widened(given), []
    for _ in range(4):
        x = (x - x.sum(0) / 16).tanh()
        expected.append(x := x - x.sum(1, keepdim=True) / 16)
    assert_matches(define(function, [given]).execute([given]), expected[::3])
    assert found
