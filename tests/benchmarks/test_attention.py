"""The attention benchmark's programs reach the generated kernels. Its times are not tested."""

import pytest

from benchmarks.attention import Case, Problem


@pytest.mark.parametrize("variant", ["causal", "soft_cap"])
def test_a_variant_is_fused_and_right(variant):
    problem = Problem(Case(variant, length=32, width=16), "cpu", tokens=64, hidden=64)
    assert problem.error(problem.ours("fused")) < 0.005  # `ours` checks the plans
